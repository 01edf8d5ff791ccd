#nullable enable
using System;
using System.Globalization;
using System.Linq;

namespace Bellwire.V1
{
    // Arrays are copied whole, in the machine's byte order, which is the wire's wherever Unity or .NET games run.
    public sealed partial class Tensor
    {
        private static readonly (Dtype Dtype, Type Type, int Size)[] Types =
        {
            (Dtype.Float32, typeof(float), 4), (Dtype.Float64, typeof(double), 8), (Dtype.Int64, typeof(long), 8),
            (Dtype.Int32, typeof(int), 4), (Dtype.Int16, typeof(short), 2), (Dtype.Int8, typeof(sbyte), 1),
            (Dtype.Uint64, typeof(ulong), 8), (Dtype.Uint32, typeof(uint), 4), (Dtype.Uint16, typeof(ushort), 2),
            (Dtype.Uint8, typeof(byte), 1), (Dtype.Bool, typeof(bool), 1),
        };

        /// <summary>A member of a Dict.</summary>
        public Tensor this[string name] => Members.TryGetValue(name, out Tensor member)
            ? member
            : throw BellwireException.Invalid($"the tensor has no member \"{name}\"; it has [{string.Join(", ", Members.Keys)}]");

        /// <summary>A member of a Tuple.</summary>
        public Tensor this[int index] => this[Key(index)];

        public static implicit operator Tensor(Array? elements) => elements == null ? null! : Of(elements);

        public static implicit operator Tensor(long number) => Of(new[] { number });

        public static implicit operator Tensor(double number) => Of(new[] { number });

        /// <summary>
        /// Copies an array of numbers, bools or enums, of any rank. A flat one needs no shape: the server cuts it
        /// into rows of the shape that the field expects.
        /// </summary>
        public static Tensor Of(Array elements, params long[] shape)
        {
            Type type = elements.GetType().GetElementType();
            var tensor = new Tensor();
            tensor.Shape.AddRange(shape);
            if (shape.Length == 0 && elements.Rank > 1)
                for (int axis = 0; axis < elements.Rank; axis++) tensor.Shape.Add(elements.GetLength(axis));
            if (type.IsEnum)
            {
                // Mono's BlockCopy takes only arrays of primitives.
                type = Enum.GetUnderlyingType(type);
                var numbers = Array.CreateInstance(type, Enumerable.Range(0, elements.Rank).Select(elements.GetLength).ToArray());
                Array.Copy(elements, numbers, elements.Length);
                elements = numbers;
            }
            tensor.Dtype = Array.Find(Types, known => known.Type == type).Dtype;
            if (tensor.Dtype == Dtype.Unspecified)
                throw BellwireException.Invalid($"a tensor holds numbers or bools, not {type.Name}; use an array like float[] or float[,]");
            tensor.Data = new byte[Buffer.ByteLength(elements)];
            Buffer.BlockCopy(elements, 0, tensor.Data, 0, tensor.Data.Length);
            return tensor;
        }

        /// <summary>Makes the tensor of a Dict space from its members.</summary>
        public static Tensor Dict(params (string Name, Tensor Tensor)[] members)
        {
            var tensor = new Tensor();
            foreach (var (name, member) in members) tensor.Members.Add(name, member);
            return tensor;
        }

        /// <summary>Makes the tensor of a Tuple space from its members. A null is left out, which in a mask allows everything.</summary>
        public static Tensor Tuple(params Tensor?[] members)
        {
            var tensor = new Tensor();
            for (int index = 0; index < members.Length; index++)
                if (members[index] is Tensor member) tensor.Members.Add(Key(index), member);
            return tensor;
        }

        /// <summary>The elements in row-major order, as with the methods that follow.</summary>
        public float[] ToFloats() => Dtype == Dtype.Float32 ? As<float>() : Array.ConvertAll(ToDoubles(), value => (float)value);

        public double[] ToDoubles() => As<double>();

        public long[] ToLongs() => Dtype switch
        {
            Dtype.Float16 or Dtype.Float32 or Dtype.Float64 or Dtype.Unspecified when Members.Count == 0 =>
                throw BellwireException.Invalid("the tensor holds floats; use ToFloats or ToDoubles"),
            Dtype.Uint64 => Array.ConvertAll(As<ulong>(), value => checked((long)value)),
            _ => As<long>(),
        };

        public int[] ToInts() => Array.ConvertAll(ToLongs(), value => checked((int)value));

        /// <summary>The only element, such as one agent's Discrete action.</summary>
        public int ToInt() => Only(ToInts());

        public float ToFloat() => Only(ToFloats());

        private static string Key(int index) => index.ToString(CultureInfo.InvariantCulture);

        private static T Only<T>(T[] elements) => elements.Length == 1
            ? elements[0]
            : throw BellwireException.Invalid($"the tensor has {elements.Length} elements, not one; take them as an array");

        private T[] As<T>()
        {
            Array elements = Elements();
            if (elements.GetType() == typeof(T[])) return (T[])elements;
            var widened = new T[elements.Length];
            Array.Copy(elements, widened, elements.Length);
            return widened;
        }

        private Array Elements()
        {
            if (Members.Count != 0)
                throw BellwireException.Invalid($"the tensor is nested; take one of its members [{string.Join(", ", Members.Keys)}]");
            if (Data.Length == 0) return Values.ToArray();
            Dtype stored = Dtype switch { Dtype.Float16 => Dtype.Uint16, Dtype.Bool => Dtype.Uint8, _ => Dtype };
            var (_, type, size) = Array.Find(Types, known => known.Dtype == stored);
            if (size == 0 || Data.Length % size != 0)
                throw BellwireException.Invalid($"the tensor has {Data.Length} bytes, which is no whole number of {Dtype}");
            var elements = Array.CreateInstance(type, Data.Length / size);
            Buffer.BlockCopy(Data, 0, elements, 0, Data.Length);
            return Dtype == Dtype.Float16 ? Array.ConvertAll((ushort[])elements, FromHalf) : elements;
        }

        // .NET Standard has no Half: 1 bit of sign, 5 of exponent and 10 of fraction.
        private static double FromHalf(ushort bits)
        {
            int exponent = bits >> 10 & 31, fraction = bits & 1023;
            double size = exponent switch
            {
                0 => fraction * Math.Pow(2, -24),
                31 => fraction == 0 ? double.PositiveInfinity : double.NaN,
                _ => (1024 + fraction) * Math.Pow(2, exponent - 25),
            };
            return bits >> 15 == 0 ? size : -size;
        }
    }
}

#nullable enable
using System.Collections.Generic;
using Bellwire.V1;

namespace Bellwire
{
    /// <summary>Makes spaces, which mean what Gymnasium's of the same names mean.</summary>
    public static class Spaces
    {
        /// <summary>Makes a Box of floats with no bounds.</summary>
        public static Space Box(params long[] shape) => Box(shape, new double[0], new double[0]);

        public static Space Box(long[] shape, double low, double high, Dtype dtype = Dtype.Float32) =>
            Box(shape, new[] { low }, new[] { high }, dtype);

        /// <summary>Makes a Box with bounds for each element.</summary>
        public static Space Box(long[] shape, IEnumerable<double> low, IEnumerable<double> high, Dtype dtype = Dtype.Float32)
        {
            var box = new Box { Dtype = dtype };
            box.Shape.AddRange(shape);
            box.Low.AddRange(low);
            box.High.AddRange(high);
            return new Space { Box = box };
        }

        public static Space Discrete(long n, long start = 0) => new() { Discrete = new() { N = n, Start = start } };

        public static Space MultiDiscrete(params long[] nvec)
        {
            var space = new MultiDiscrete();
            space.Nvec.AddRange(nvec);
            return new Space { MultiDiscrete = space };
        }

        public static Space MultiBinary(params long[] shape)
        {
            var space = new MultiBinary();
            space.Shape.AddRange(shape);
            return new Space { MultiBinary = space };
        }

        public static Space Tuple(params Space[] members)
        {
            var space = new Tuple();
            space.Spaces.AddRange(members);
            return new Space { Tuple = space };
        }

        public static Space Dict(params (string Name, Space Space)[] members)
        {
            var space = new Dict();
            foreach (var (name, member) in members) space.Spaces.Add(name, member);
            return new Space { Dict = space };
        }
    }
}

#nullable enable
using System;
using System.Collections.Generic;
using System.Text;

namespace Bellwire.Wire
{
    /// <summary>Reads protobuf's binary encoding.</summary>
    internal sealed class Reader
    {
        private const int MaxDepth = 200;
        private readonly byte[] _buffer;
        private readonly int _end, _depth;
        private int _position;

        private Reader(byte[] buffer, int start, int end, int depth) =>
            (_buffer, _position, _end, _depth) = (buffer, start, end, depth);

        private bool HasMore => _position < _end;

        public static T Decode<T>(byte[] buffer, T message) where T : IMessage =>
            new Reader(buffer, 0, buffer.Length, 0).Fill(message);

        public bool Bool() => UInt64() != 0;

        public int Int32() => unchecked((int)UInt64());

        public long Int64() => unchecked((long)UInt64());

        public uint UInt32() => unchecked((uint)UInt64());

        public ulong UInt64()
        {
            ulong value = 0;
            for (int shift = 0; shift < 64; shift += 7)
            {
                byte next = _buffer[Take(1)];
                value |= (ulong)(next & 0x7F) << shift;
                if (next < 0x80) return value;
            }
            throw Malformed();
        }

        public double Double() => BitConverter.ToDouble(_buffer, Take(8));

        public string String()
        {
            int start = Take(UInt64());
            return Encoding.UTF8.GetString(_buffer, start, _position - start);
        }

        public byte[] Bytes()
        {
            int start = Take(UInt64());
            var bytes = new byte[_position - start];
            Buffer.BlockCopy(_buffer, start, bytes, 0, bytes.Length);
            return bytes;
        }

        public T Message<T>(T message) where T : IMessage => Part().Fill(message);

        public void Packed<T>(List<T> list, Func<Reader, T> read)
        {
            for (Reader part = Part(); part.HasMore;) list.Add(read(part));
        }

        /// <summary>Reads one entry of a map. <paramref name="value"/> is the default for an entry with no value.</summary>
        public void Entry<T>(Dictionary<string, T> map, T value, Func<Reader, T> read)
        {
            string key = "";
            for (Reader part = Part(); part.HasMore;)
            {
                uint tag = part.UInt32();
                if (tag >> 3 == 1) key = part.String();
                else if (tag >> 3 == 2) value = read(part);
                else part.Skip(tag);
            }
            map[key] = value;
        }

        /// <summary>Passes over a field that a newer server has.</summary>
        public void Skip(uint tag)
        {
            switch (tag & 7)
            {
                case 0: UInt64(); break;
                case 1: Take(8); break;
                case 2: Take(UInt64()); break;
                case 5: Take(4); break;
                default: throw Malformed();
            }
        }

        private T Fill<T>(T message) where T : IMessage
        {
            while (HasMore) message.ReadField(this, UInt32());
            return message;
        }

        private Reader Part()
        {
            int start = Take(UInt64());
            return _depth < MaxDepth ? new Reader(_buffer, start, _position, _depth + 1) : throw Malformed();
        }

        private int Take(ulong count)
        {
            if (count > (ulong)(_end - _position)) throw Malformed();
            _position += (int)count;
            return _position - (int)count;
        }

        private static BellwireException Malformed() =>
            new(Code.Internal, "the reply is not valid protobuf; check that the address is that of `bellwire serve --http`");
    }
}

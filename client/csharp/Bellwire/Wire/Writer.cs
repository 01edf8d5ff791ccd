#nullable enable
using System;
using System.Text;

namespace Bellwire.Wire
{
    /// <summary>Writes protobuf's binary encoding.</summary>
    internal sealed class Writer
    {
        private byte[] _buffer = new byte[256];
        private int _length;

        public static byte[] Encode(IMessage message)
        {
            var writer = new Writer();
            message.Write(writer);
            Array.Resize(ref writer._buffer, writer._length);
            return writer._buffer;
        }

        public Writer Tag(uint tag)
        {
            UInt64(tag);
            return this;
        }

        public void Bool(bool value) => UInt64(value ? 1UL : 0UL);

        public void Int32(int value) => Int64(value);

        public void Int64(long value) => UInt64(unchecked((ulong)value));

        public void UInt32(uint value) => UInt64(value);

        public void UInt64(ulong value)
        {
            Reserve(10);
            for (; value >= 0x80; value >>= 7) _buffer[_length++] = (byte)(value & 0x7F | 0x80);
            _buffer[_length++] = (byte)value;
        }

        public void Double(double value)
        {
            Reserve(8);
            long bits = BitConverter.DoubleToInt64Bits(value);
            for (int shift = 0; shift < 64; shift += 8) _buffer[_length++] = (byte)(bits >> shift & 0xFF);
        }

        public void String(string value) => Bytes(Encoding.UTF8.GetBytes(value));

        public void Bytes(byte[] value)
        {
            Int32(value.Length);
            Reserve(value.Length);
            Buffer.BlockCopy(value, 0, _buffer, _length, value.Length);
            _length += value.Length;
        }

        public void Message(IMessage message)
        {
            int start = Begin();
            message.Write(this);
            End(start);
        }

        /// <summary>Begins a part whose size is not yet known.</summary>
        public int Begin() => _length;

        /// <summary>Ends a part by inserting its size before it, so that messages need not be measured first.</summary>
        public void End(int start)
        {
            int size = _length - start, width = 1;
            for (int rest = size; rest >= 0x80; rest >>= 7) width++;
            Reserve(10);
            Buffer.BlockCopy(_buffer, start, _buffer, start + width, size);
            _length = start;
            Int32(size);
            _length += size;
        }

        private void Reserve(int count)
        {
            if (count > _buffer.Length - _length) Array.Resize(ref _buffer, checked(2 * _length + count + 256));
        }
    }
}

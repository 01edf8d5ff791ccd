#nullable enable

namespace Bellwire.Wire
{
    /// <summary>The methods that every generated message has.</summary>
    internal interface IMessage
    {
        void Write(Writer writer);

        void ReadField(Reader reader, uint tag);
    }
}

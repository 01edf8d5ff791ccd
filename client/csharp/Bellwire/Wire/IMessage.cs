#nullable enable

namespace Bellwire.Wire
{
    /// <summary>What the generator gives each message of the contract.</summary>
    internal interface IMessage
    {
        void Write(Writer writer);

        void ReadField(Reader reader, uint tag);
    }
}

#nullable enable
using System;
using System.Threading;
using System.Threading.Tasks;

namespace Bellwire
{
    /// <summary>Carries requests. It is called in the caller's synchronization context, so in Unity on the main thread.</summary>
    public interface ITransport
    {
        /// <summary>
        /// Posts <paramref name="body"/> as application/proto, with the Authorization header if there is one, and
        /// follows no redirect. Returns any reply, whatever its status, and throws IOException if none came.
        /// </summary>
        Task<HttpReply> PostAsync(Uri url, string? authorization, byte[] body, CancellationToken cancel);

        /// <summary>Waits between attempts. It is the transport's job because WebGL has no Task.Delay.</summary>
        Task PauseAsync(TimeSpan time, CancellationToken cancel);
    }

    public readonly struct HttpReply
    {
        public HttpReply(int status, byte[]? body) => (Status, Body) = (status, body ?? Array.Empty<byte>());

        public int Status { get; }

        public byte[] Body { get; }
    }
}

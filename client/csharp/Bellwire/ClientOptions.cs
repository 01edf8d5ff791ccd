#nullable enable
using System;

namespace Bellwire
{
    public sealed class ClientOptions
    {
        /// <summary>With a token, HOST:PORT means TLS unless the host is this machine.</summary>
        public string? Token { get; set; }

        /// <summary>PEM text: the certificates to trust in place of the system's. It turns TLS on.</summary>
        public string? Certificate { get; set; }

        /// <summary>The name that the server's certificate must have, if not the address's. It turns TLS on.</summary>
        public string? ServerName { get; set; }

        /// <summary>Lets the token go to another machine's http:// address, where the network can read it.</summary>
        public bool AllowPlaintextToken { get; set; }

        /// <summary>How long to go on retrying while the server is away.</summary>
        public TimeSpan Patience { get; set; } = TimeSpan.FromSeconds(30);

        /// <summary>How long to wait for one reply. Raise it for longer updates.</summary>
        public TimeSpan Timeout { get; set; } = TimeSpan.FromMinutes(10);

        /// <summary>Used in place of HttpClient. Certificates and timeouts are then its concern.</summary>
        public ITransport? Transport { get; set; }
    }
}

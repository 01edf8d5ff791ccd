#nullable enable
using System;
using System.Diagnostics;
using System.IO;
using System.Linq;
using System.Net;
using System.Threading;
using System.Threading.Tasks;
using Bellwire.Wire;

namespace Bellwire
{
    /// <summary>Sends calls to a server, retries them, and turns failures into exceptions.</summary>
    internal sealed class Connection : IDisposable
    {
        // The wait is short if the server has never answered, because the address is then probably wrong.
        private static readonly TimeSpan FirstPatience = TimeSpan.FromSeconds(2);
        private static readonly TimeSpan Pause = TimeSpan.FromSeconds(0.1);
        private readonly Uri _root;
        private readonly string? _authorization;
        private readonly TimeSpan _patience;
        private readonly ITransport _transport;
        private volatile bool _reached, _disposed;

        public Connection(string address, ClientOptions options)
        {
            string? token = string.IsNullOrWhiteSpace(options.Token) ? null : options.Token!.Trim();
            if (token != null && token.Any(letter => letter < ' ' || letter > '~'))
                throw BellwireException.Invalid("a token must be printable ASCII text");
            bool tls = options.Certificate != null || options.ServerName != null;
            if (tls && options.Transport != null)
                throw BellwireException.Invalid("your own Transport checks certificates itself; leave out Certificate and ServerName");
            _root = Root(address, tls, token != null, options.AllowPlaintextToken);
            _authorization = token == null ? null : "Bearer " + token;
            _patience = options.Patience;
            _transport = options.Transport ?? new HttpTransport(options);
        }

        /// <summary>Sends the request, again if need be, until the server answers or patience runs out.</summary>
        public async Task<T> CallAsync<T>(string path, IMessage request, T reply, CancellationToken cancel) where T : IMessage
        {
            byte[] body = Writer.Encode(request);
            Stopwatch? away = null;
            while (true)
            {
                try
                {
                    return Reader.Decode(await PostAsync(path, body, cancel), reply);
                }
                catch (BellwireException failure) when (failure.Code == Code.Unavailable)
                {
                    if (away?.Elapsed >= (_reached || _patience < FirstPatience ? _patience : FirstPatience)) throw;
                }
                // The first retry is at once, as the server may only have closed an idle connection.
                if (away == null) away = Stopwatch.StartNew();
                else await _transport.PauseAsync(Pause, cancel);
            }
        }

        /// <summary>Makes one attempt.</summary>
        public async Task<byte[]> PostAsync(string path, byte[] body, CancellationToken cancel)
        {
            if (_disposed) throw Disposed();
            HttpReply reply;
            try
            {
                reply = await _transport.PostAsync(new Uri(_root + path), _authorization, body, cancel);
            }
            catch (Exception) when (_disposed)
            {
                throw Disposed();
            }
            catch (IOException failure)
            {
                string hint = _reached ? "" : " (check that this is its --http address, and its TLS)";
                throw new BellwireException(Code.Unavailable, $"the server at {_root} is unavailable{hint}: {failure.Message}", failure);
            }
            _reached = true;
            return reply.Status == 200 ? reply.Body : throw BellwireException.FromReply(reply);
        }

        public void Dispose()
        {
            _disposed = true;
            (_transport as HttpTransport)?.Dispose();
        }

        private static BellwireException Disposed() => new(Code.FailedPrecondition, "this client is disposed; make a new one");

        private static Uri Root(string address, bool tls, bool hasToken, bool allowPlaintext)
        {
            bool bare = !address.Contains("://");
            string url = address.TrimEnd('/') + "/";
            if (!Uri.TryCreate(bare ? "http://" + url : url, UriKind.Absolute, out Uri root) || root.Scheme is not ("http" or "https"))
                throw BellwireException.Invalid($"the address must be HOST:PORT, http://HOST:PORT or https://HOST:PORT, not \"{address}\"");
            bool local = IPAddress.TryParse(root.DnsSafeHost, out IPAddress ip) ? IPAddress.IsLoopback(ip) : root.Host == "localhost";
            if (root.Scheme == "https" || !(tls || hasToken && !local)) return root;
            if (bare) return new Uri("https://" + url);
            if (allowPlaintext && !tls) return root;
            throw BellwireException.Invalid(tls
                ? $"Certificate and ServerName are for https://, but the address is {root}"
                : $"the token would go to {root} in the clear; use https://, or set AllowPlaintextToken");
        }
    }
}

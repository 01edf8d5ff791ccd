#nullable enable
using System;
using System.IO;
using System.Net;
using System.Net.Http;
using System.Net.Sockets;
using System.Threading;
using System.Threading.Tasks;

namespace Bellwire
{
    /// <summary>The transport over the base library's HttpClient.</summary>
    internal sealed class HttpTransport : ITransport, IDisposable
    {
        private readonly HttpClient _http;

        public HttpTransport(ClientOptions options)
        {
            // A proxy or a redirect could take a token that is meant for loopback off the machine.
            var handler = new HttpClientHandler { UseProxy = false, AllowAutoRedirect = false, UseCookies = false };
            if (options.Certificate != null)
            {
                var trust = new Trust(options.Certificate);
                handler.ServerCertificateCustomValidationCallback =
                    (_, certificate, chain, errors) => trust.Accepts(certificate, chain, errors);
            }
            _http = new HttpClient(handler) { Timeout = options.Timeout };
            // HttpClient checks the certificate against this name.
            if (options.ServerName != null) _http.DefaultRequestHeaders.Host = options.ServerName;
        }

        public async Task<HttpReply> PostAsync(Uri url, string? authorization, byte[] body, CancellationToken cancel)
        {
            using var request = new HttpRequestMessage(HttpMethod.Post, url) { Content = new ByteArrayContent(body) };
            request.Content.Headers.TryAddWithoutValidation("Content-Type", "application/proto");
            if (authorization != null) request.Headers.TryAddWithoutValidation("Authorization", authorization);
            try
            {
                using HttpResponseMessage reply = await _http.SendAsync(request, cancel).ConfigureAwait(false);
                return new HttpReply((int)reply.StatusCode, await reply.Content.ReadAsByteArrayAsync().ConfigureAwait(false));
            }
            catch (Exception failure) when (failure is HttpRequestException or WebException or SocketException)
            {
                throw new IOException(failure.GetBaseException().Message, failure);
            }
            catch (OperationCanceledException failure) when (!cancel.IsCancellationRequested)
            {
                string message = $"no reply came within {_http.Timeout.TotalSeconds} s; for long calls, raise ClientOptions.Timeout";
                throw new BellwireException(Code.DeadlineExceeded, message, failure);
            }
        }

        public Task PauseAsync(TimeSpan time, CancellationToken cancel) => Task.Delay(time, cancel);

        public void Dispose() => _http.Dispose();
    }
}

using System;
using System.Net.Http;
using System.Threading;
using System.Threading.Tasks;
using Bellwire;

/// <summary>A transport of the user's own, whose replies a scene decides.</summary>
sealed class Relay : ITransport
{
    private static readonly HttpClient Http = new(new HttpClientHandler { UseProxy = false });
    private readonly Func<Uri, byte[], Task<HttpReply>> _post;

    public Relay(Func<Uri, byte[], Task<HttpReply>> post) => _post = post;

    public static async Task<HttpReply> Forward(Uri url, byte[] body)
    {
        var content = new ByteArrayContent(body) { Headers = { ContentType = new("application/proto") } };
        using HttpResponseMessage reply = await Http.PostAsync(url, content);
        return new HttpReply((int)reply.StatusCode, await reply.Content.ReadAsByteArrayAsync());
    }

    public Task<HttpReply> PostAsync(Uri url, string? authorization, byte[] body, CancellationToken cancel) => _post(url, body);

    public Task PauseAsync(TimeSpan time, CancellationToken cancel) => Task.Delay(time, cancel);
}

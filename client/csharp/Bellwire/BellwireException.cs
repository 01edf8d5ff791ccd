#nullable enable
using System;
using System.Text;
using System.Text.RegularExpressions;

namespace Bellwire
{
    /// <summary>The kinds of failure, with gRPC's names and numbers.</summary>
    public enum Code
    {
        Canceled = 1, Unknown, InvalidArgument, DeadlineExceeded, NotFound, AlreadyExists, PermissionDenied,
        ResourceExhausted, FailedPrecondition, Aborted, OutOfRange, Unimplemented, Internal, Unavailable,
        DataLoss, Unauthenticated,
    }

    /// <summary>Any failure. <see cref="Code"/> says which kind, and the message names the cause.</summary>
    public sealed class BellwireException : Exception
    {
        public BellwireException(Code code, string message, Exception? cause = null) : base(message, cause) =>
            Code = code;

        public Code Code { get; }

        internal static BellwireException Invalid(string message) => new(Code.InvalidArgument, message);

        internal static BellwireException FromReply(HttpReply reply)
        {
            string json = Encoding.UTF8.GetString(reply.Body);
            if (Enum.TryParse(Field(json, "code")?.Replace("_", ""), ignoreCase: true, out Code code))
                return new(code, Field(json, "message") ?? code.ToString());
            code = reply.Status switch
            {
                400 => Code.Internal,
                401 => Code.Unauthenticated,
                403 => Code.PermissionDenied,
                404 => Code.Unimplemented,
                429 or 502 or 503 or 504 => Code.Unavailable,
                _ => Code.Unknown,
            };
            return new(code, $"HTTP {reply.Status} came from something other than Bellwire; check the address and any proxy");
        }

        // A regex is enough for the two JSON strings that this client reads, and Unity has no built-in parser.
        private static string? Field(string json, string name)
        {
            Match match = Regex.Match(json, $@"""{name}""\s*:\s*""((?:[^""\\]|\\[""\\/bfnrt]|\\u[0-9a-fA-F]{{4}})*)""");
            return match.Success ? Regex.Unescape(match.Groups[1].Value) : null;
        }
    }
}

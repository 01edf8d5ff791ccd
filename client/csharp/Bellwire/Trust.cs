#nullable enable
using System;
using System.Linq;
using System.Net.Security;
using System.Security.Cryptography;
using System.Security.Cryptography.X509Certificates;
using System.Text.RegularExpressions;

namespace Bellwire
{
    /// <summary>Accepts a server whose certificate is one of those given, or descends from one.</summary>
    internal sealed class Trust
    {
        private const string ServerAuthentication = "1.3.6.1.5.5.7.3.1";
        private readonly X509Certificate2[] _trusted;

        public Trust(string pem)
        {
            try
            {
                _trusted = Regex.Matches(pem, "-----BEGIN CERTIFICATE-----([^-]*)-----END").Cast<Match>()
                    .Select(match => new X509Certificate2(Convert.FromBase64String(match.Groups[1].Value))).ToArray();
            }
            catch (Exception failure) when (failure is FormatException or CryptographicException)
            {
                throw BellwireException.Invalid($"Certificate is damaged; copy it again: {failure.Message}");
            }
            if (_trusted.Length == 0)
                throw BellwireException.Invalid("Certificate must be the text of a PEM file, and not its path");
        }

        public bool Accepts(X509Certificate2? server, X509Chain? presented, SslPolicyErrors errors)
        {
            // The system has checked the name. Only its verdict on the chain is set aside.
            if (server == null || (errors & ~SslPolicyErrors.RemoteCertificateChainErrors) != 0) return false;
            using var chain = new X509Chain();
            chain.ChainPolicy.RevocationMode = X509RevocationMode.NoCheck;
            chain.ChainPolicy.ApplicationPolicy.Add(new Oid(ServerAuthentication));
            chain.ChainPolicy.ExtraStore.AddRange(_trusted);
            if (presented != null) chain.ChainPolicy.ExtraStore.AddRange(Certificates(presented));
            chain.Build(server);
            var harmless = X509ChainStatusFlags.UntrustedRoot | (IsTrusted(server) ? X509ChainStatusFlags.PartialChain : 0);
            return chain.ChainStatus.All(fault => (fault.Status & ~harmless) == 0) && Certificates(chain).Any(IsTrusted);
        }

        private bool IsTrusted(X509Certificate2 certificate) =>
            _trusted.Any(trusted => trusted.RawData.SequenceEqual(certificate.RawData));

        private static X509Certificate2[] Certificates(X509Chain chain) =>
            chain.ChainElements.Cast<X509ChainElement>().Select(element => element.Certificate).ToArray();
    }
}

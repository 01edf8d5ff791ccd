"""Who may make which call, and the certificate and tokens that a server makes when it is given none."""

import datetime
import hashlib
import ipaddress
import os
import secrets
import socket
import ssl
import tempfile
import tomllib
from dataclasses import dataclass
from pathlib import Path

import grpc

from bellwire.connection import is_local
from bellwire.errors import Error, invalid
from bellwire_server.options import Options

# Each scope includes those before it. A call that is not listed needs admin.
SCOPES = "query", "play", "admin"
NEEDS = {
    **dict.fromkeys(("GetRun", "ListRuns", "ListCheckpoints", "ListEpisodes", "ListMetrics"), "query"),
    **dict.fromkeys(("GetValues", "GetPolicy", "ComputeTargets"), "query"),
    **dict.fromkeys(("Step", "StepStream", "SendTrajectories"), "play"),
}
SHORTEST_TOKEN = 16
# A generated certificate cannot list every address that leads to the server, so it also has this name.
SERVER_NAME = "bellwire"


class Tokens:
    """The tokens that a server accepts, read from a TOML file that gives each scope one or a list."""

    def __init__(self, path: Path) -> None:
        try:
            scopes = tomllib.loads(path.read_text("utf-8-sig"))
        except (OSError, tomllib.TOMLDecodeError) as error:
            raise invalid(
                f'cannot read tokens from {path}, whose lines are like admin = "...": {error}'
            ) from None
        except UnicodeError:
            raise invalid(f"cannot read tokens from {path}: save it as UTF-8") from None
        self._scopes: dict[bytes, str] = {}
        for scope, tokens in scopes.items():
            if scope not in SCOPES:
                raise invalid(f"{path} has a key other than {', '.join(SCOPES)}")
            for token in tokens if isinstance(tokens, list) else [tokens]:
                if not (isinstance(token, str) and len(token) >= SHORTEST_TOKEN and token.isascii()):
                    raise invalid(
                        f"in {path}, a token for {scope} is not {SHORTEST_TOKEN} or more ASCII characters"
                    )
                if self._scopes.setdefault(_digest(token), scope) != scope:
                    raise invalid(f"in {path}, one token has two scopes")
        if not self._scopes:
            raise invalid(f"{path} holds no token")

    def refusal(self, call: str, authorization: str) -> Error | None:
        """Returns the error for a call whose authorization header does not allow it, or else None."""
        scheme, _, token = authorization.partition(" ")
        # Digests are compared, so the time that the lookup takes reveals nothing about the tokens.
        scope = self._scopes.get(_digest(token.strip())) if scheme.lower() == "bearer" else None
        if scope is None:
            cause = "the token is not one of this server's" if authorization else "this server needs a token"
            return Error(
                grpc.StatusCode.UNAUTHENTICATED,
                f"{cause}; give token= in Python, --token to a command, or authorization: Bearer TOKEN",
            )
        needed = NEEDS.get(call, "admin")
        if SCOPES.index(scope) < SCOPES.index(needed):
            return Error(
                grpc.StatusCode.PERMISSION_DENIED, f"{call} needs scope {needed}, and the token has {scope}"
            )
        return None


@dataclass(frozen=True)
class Access:
    """How a server's listeners are secured."""

    credentials: grpc.ServerCredentials | None
    tls: ssl.SSLContext | None  # The same certificate, for HTTP.
    tokens: Tokens | None
    advice: list[str]  # Sentences that tell a client how to use the generated tokens or certificate.


def arrange(
    listen: str,
    data_dir: Path,
    certificate: Path | None,
    key: Path | None,
    tokens: Path | None,
    plaintext: bool,
    http: str | None = None,
) -> Access:
    """Loads the tokens and the certificate, and generates those that are needed and were not given.

    If `listen` or `http` is not on loopback, both listeners need tokens and TLS. `plaintext` says that a
    proxy terminates TLS: no certificate is then used, and tokens are needed even on loopback.
    """
    if (certificate is None) != (key is None) or (plaintext and certificate):
        raise invalid("give --tls-cert and --tls-key together, or --plaintext, or none of them")
    exposed = not (is_local(listen) and (http is None or is_local(http)))
    advice = []
    # Behind a proxy, even loopback is reached from elsewhere.
    if tokens is None and (exposed or plaintext):
        tokens = data_dir / "tokens.toml"
        if not tokens.exists():
            _write_secret(
                tokens, "".join(f'{scope} = "{secrets.token_urlsafe()}"\n' for scope in SCOPES).encode()
            )
        advice.append(f"A client needs a token from {tokens}: token=..., or BELLWIRE_TOKEN for the commands.")
    if certificate is None and exposed and not plaintext:
        certificate = data_dir / "certificate.pem"
        key = data_dir / "key.pem"
        if not certificate.exists():
            _make_certificate(certificate, key)
        advice.append(
            f'A client needs a copy of {certificate}: tls="certificate.pem", server_name="{SERVER_NAME}", '
            f"or --tls-ca certificate.pem --tls-server-name {SERVER_NAME} for the commands."
        )
    credentials = tls = None
    if certificate and key:
        tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        try:
            tls.load_cert_chain(certificate, key, password="")
        except OSError as error:
            raise invalid(
                f"{certificate} and {key} are not a PEM certificate and its plain key: {error}"
            ) from None
        credentials = grpc.ssl_server_credentials([(key.read_bytes(), certificate.read_bytes())])
    return Access(credentials, tls, Tokens(tokens) if tokens else None, advice)


def of(options: Options) -> Access:
    return arrange(
        options.listen,
        options.data_dir,
        certificate=options.tls_cert,
        key=options.tls_key,
        tokens=options.tokens,
        plaintext=options.plaintext,
        http=options.http,
    )


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="replace")).digest()


def _write_secret(path: Path, content: bytes) -> None:
    # A temporary file has mode 0600 from the start.
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    Path(file.name).replace(path)


def _make_certificate(certificate: Path, key: Path) -> None:
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    private = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string(f"CN={SERVER_NAME}")
    now = datetime.datetime.now(datetime.UTC)
    hosts = [
        x509.DNSName(host) for host in {SERVER_NAME, "localhost", socket.gethostname()} if host.isascii()
    ]
    addresses = [x509.IPAddress(ipaddress.ip_address(address)) for address in ("127.0.0.1", "::1")]
    signed = (
        x509.CertificateBuilder(name, name, private.public_key(), x509.random_serial_number())
        .not_valid_before(now - datetime.timedelta(days=1))
        .not_valid_after(now + datetime.timedelta(days=3650))
        .add_extension(x509.SubjectAlternativeName([*hosts, *addresses]), critical=False)
        .sign(private, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    _write_secret(
        key, private.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    _write_secret(certificate, signed.public_bytes(pem))

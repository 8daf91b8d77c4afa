"""Where a run is mirrored: a tracking URI, taken apart so that its credentials stay unseen."""

import dataclasses
import os
import re
from pathlib import Path
from urllib.parse import quote, unquote

from pretrain.errors import UserError

OFF = "off"
URI_VARIABLE = "MLFLOW_TRACKING_URI"
_DEFAULT_STORE = "mlflow.db"
# Matches a complete host, so as to tell one from the start of an unescaped password.
_HOST = r"(.*@)?(localhost|[\w-]+(\.[\w-]+)+|[\w.-]+:\d+|\[[\w:]+\](:\d+)?)"


@dataclasses.dataclass(frozen=True)
class Address:
    shown: str
    """Without credentials: the only form that may be printed or saved."""
    uri: str = dataclasses.field(repr=False)
    """The form that MLflow's client is given."""
    environment: dict[str, str] = dataclasses.field(default_factory=dict, repr=False)
    secrets: tuple[str, ...] = dataclasses.field(default=(), repr=False)

    def explain(self, error: Exception) -> str:
        """The error in one line, less any credentials, which a database's driver may quote."""
        text = str(error).strip() or type(error).__name__
        spellings = {x for s in self.secrets for x in (s, unquote(s), _quoted(s)) if x}
        for secret in sorted(spellings, key=len, reverse=True):
            text = re.sub(rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])", "***", text)
        line = text.partition("\n")[0]
        # The HTTP libraries wrap the cause in several hundred characters.
        cause = re.search(r"\[Errno -?\d+\] ([\w ]+)|((?:Read|Connection to \S+) timed out)", line)
        return (cause[1] or cause[2]) if cause else line[:300]


def choose_address(run_dir: Path, uri: str | None, otherwise: str | None = None) -> Address | None:
    """The first of `uri`, MLFLOW_TRACKING_URI, `otherwise` and the folder's store. None if off."""
    uri = (uri or os.environ.get(URI_VARIABLE) or otherwise or "").strip()
    if uri == OFF:
        return None
    return _parse(uri) if uri else default_address(run_dir)


def default_address(run_dir: Path) -> Address:
    return sqlite_address(run_dir.absolute() / _DEFAULT_STORE)


def sqlite_address(path: Path) -> Address:
    uri = f"sqlite:///{quote(str(path))}"
    return Address(uri, uri)


def _parse(uri: str) -> Address:
    """Split off the credentials, and refuse slips. Any scheme passes, since plugins add some."""
    if not (match := re.fullmatch(r"([A-Za-z][\w+.-]*)://(.+)", uri, re.DOTALL)):
        # Such as SageMaker's ARN. MLflow would take HOST or HOST:PORT for a folder.
        if not re.fullmatch(r"databricks(-uc)?|[A-Za-z][\w+.-]*:(?!\d+(/|$))[^@?#;]+", uri):
            raise UserError(
                "the tracking URI is not of the form https://HOST, sqlite:///FILE or "
                f"postgresql://HOST/NAME; correct it, or make it `{OFF}`"
            )
        return Address(uri, uri)
    scheme, rest = match[1].lower(), match[2]
    # People paste passwords as they are, so the user's part runs to the last @.
    userinfo, _, rest = ("", "", rest) if rest.startswith("/") else rest.rpartition("@")
    if re.match(rf"({_HOST}|[^:]*)[/?#]|.*\?.*=", userinfo, re.DOTALL):
        raise UserError(
            "the tracking URI does not show where its host begins; in a password write / ? # as "
            "%2F %3F %23, and after the host write @ as %40"
        )
    place, query = re.split(r"(?=[?#;]|\Z)", rest, maxsplit=1)
    if re.match(r"[^/\[:]*:(?!\d*(/|$))", place) and scheme != "databricks":
        raise UserError("the tracking URI's port is not a number; write USER:PASSWORD@HOST:PORT")
    user, colon, password = userinfo.partition(":")
    values = [pair.split("=", 1)[-1] for pair in re.split("[&;#]", query[1:])]
    shown, secrets = f"{scheme}://{place}", (user, password, *values)
    if scheme in ("http", "https"):
        # MLflow quotes its URI in errors, and appends its paths to it, which a query would swallow.
        login = {
            "MLFLOW_TRACKING_USERNAME": unquote(user),
            "MLFLOW_TRACKING_PASSWORD": unquote(password),
        }
        return Address(shown, shown, login if userinfo else {}, secrets)
    userinfo = f"{_quoted(user)}{colon}{_quoted(password)}@" if userinfo else ""
    return Address(shown, f"{scheme}://{userinfo}{place}{query}", secrets=secrets)


def _quoted(text: str) -> str:
    return quote(unquote(text), safe="")

"""Trust in private certificate authorities. They are kept as PEM text, which any process can unpickle."""

import functools
import os
import re
import ssl
from pathlib import Path

CaFile = str | os.PathLike[str]


def read_authorities(path: CaFile) -> str:
    """This blocks."""
    # Without its zero bytes, the ASCII of a UTF-16 file reads like any other.
    text = Path(path).read_bytes().replace(b"\0", b"").decode("ascii", "ignore")
    pem = "\n".join(re.findall("-----BEGIN CERTIFICATE-----.*?-----END CERTIFICATE-----", text, re.DOTALL))
    if not pem:
        raise ValueError(f"{path} holds no certificate in PEM form")
    try:
        context_for(pem)
    except ssl.SSLError as error:
        raise ValueError(f"a certificate in {path} is damaged") from error
    return pem


@functools.cache
def context_for(authorities: str) -> ssl.SSLContext:
    """Trusts the system's authorities and these."""
    context = ssl.create_default_context()
    context.load_verify_locations(cadata=authorities)
    return context

"""Keep credentials in URLs out of messages and output files."""

import re

# `Path` reduces the two slashes after a scheme to one. A one-letter scheme is a Windows drive.
_URL = re.compile(r"\s*([a-z][a-z0-9+.:-]+:/+)(.*)", re.IGNORECASE | re.DOTALL)
_HOST = re.compile(r"(?:[\w.-]+|\[[0-9a-f:.]+\])(?::\d+)?(?=[/?#]|$)", re.IGNORECASE)


def redact_url(text: str) -> str:
    """Return only the scheme, host and port of a URL. Any other text is returned as it is.

    Cameras take passwords in the user information, the path and the query, and a stream key is
    just a path, so no other part is safe to show.
    """
    if not (url := _URL.fullmatch(text)):
        return text
    scheme, rest = url.groups()
    user_information, _, address = rest.rpartition("@")
    host = _HOST.match(address)
    # With an unescaped / or ? before an @, either side of the @ may be part of a password.
    if not host or re.search("[/?#]", user_information):
        return f"{scheme}..."
    return scheme + host[0] + ("/..." if address[host.end() :].strip("/") else "")

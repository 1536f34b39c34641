"""Network addresses in HOST:PORT form."""

import re
import socket
from dataclasses import dataclass

from shared.errors import InputError

_ADDRESS_PATTERN = re.compile(r"(?:\[(?P<v6>[0-9A-Fa-f:.]+)\]|(?P<name>[\w.-]+)):(?P<port>\d{1,5})", re.ASCII)


@dataclass(frozen=True)
class Address:
    """A host name or IP address, and a TCP port."""

    host: str
    port: int

    @classmethod
    def match(cls, text: str) -> "Address | None":
        """Return the address in `text`, or None if `text` is not HOST:PORT."""
        match = _ADDRESS_PATTERN.fullmatch(text)
        if match is None or int(match["port"]) > 65535:
            return None
        return cls(match["v6"] or match["name"], int(match["port"]))

    @classmethod
    def parse(cls, text: str) -> "Address":
        """Return the address in `text`. Raises InputError if `text` is not HOST:PORT."""
        if address := cls.match(text):
            return address
        raise InputError(f"{text!r} is not an address. Give HOST:PORT, such as 0.0.0.0:50051 or [::1]:50051.")

    @classmethod
    def allocate_loopback(cls) -> "Address":
        """Return a loopback address whose port is currently unused. The port is not reserved."""
        with socket.create_server(("127.0.0.1", 0)) as listener:
            return cls(*listener.getsockname())

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

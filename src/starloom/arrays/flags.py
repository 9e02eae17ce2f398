"""`array.flags`."""

from typing import Any

from starloom._core import arrays as native

_KEYS = {"C": "c_contiguous", "F": "f_contiguous", "W": "writeable", "O": "owndata"}


class Flags:
    """The usual ones need no element. For the others, it asks a plain view."""

    __slots__ = ("_array",)

    _array: Any

    def __init__(self, array: Any) -> None:
        object.__setattr__(self, "_array", array)

    def _known(self) -> dict[str, bool]:
        c, f, writeable = native.flags(self._array)
        known = {"c_contiguous": c, "contiguous": c, "f_contiguous": f, "fortran": f}
        known |= {"fnc": f and not c, "forc": f or c, "aligned": True}
        return known | {"writeable": writeable, "owndata": self._array.base is None}

    def _plain(self) -> Any:
        return native.expose(self._array, False).flags

    def __getattr__(self, name: str) -> Any:
        known = self._known()
        return known[name] if name in known else getattr(self._plain(), name)

    def __getitem__(self, key: str) -> Any:
        name = _name_for(key)
        return self._known()[name] if name in self._known() else self._plain()[key]

    def __setattr__(self, name: str, value: object) -> None:
        if name == "writeable":
            native.set_writeable(self._array, bool(value))
        else:
            setattr(self._plain(), name, value)

    def __setitem__(self, key: str, value: object) -> None:
        if _name_for(key) == "writeable":
            self.writeable = value
        else:
            self._plain()[key] = value

    def __eq__(self, other: object) -> bool:
        return repr(self) == repr(other)

    def __repr__(self) -> str:
        return repr(self._plain()).replace("OWNDATA : False", f"OWNDATA : {self.owndata}")


def _name_for(key: object) -> str:
    return _KEYS.get(key, key.lower()) if isinstance(key, str) and key.isupper() else ""

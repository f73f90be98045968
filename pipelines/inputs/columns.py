"""Which of a table's columns plays which role."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from vistaray.models.errors import InputError, suggest

PHOTO_ROLES = ("photo", "photos")  # either name does for the other
NO_COLUMN = "none"  # as in --column photos=none
SPARE = "spare:"  # before the name of a column that plays no role, to make its key in a record

Record = tuple[str, dict[str, Any]]  # where a row stands, for messages, and its cells by role


class MissingColumnError(InputError):
    """A table lacks a column that is needed."""

    role = ""


def plain(name: object) -> str:
    """A column's name, whatever its case and spacing."""
    return re.sub(r"[\s_\ufeff-]+", " ", str(name)).strip().casefold()


def _synonyms(role: str) -> list[str]:
    """The role first, then any other word for it."""
    others = PHOTO_ROLES if role in PHOTO_ROLES else ()
    return list(dict.fromkeys([role, *others]))


def _name_in(names: Mapping[str, str], role: str) -> str | None:
    for word in _synonyms(role):
        if word in names:
            return names[word] or NO_COLUMN
    return None


@dataclass(frozen=True)
class Columns:
    """The roles to read, and what they may be called."""

    required: Sequence[str]
    optional: Sequence[str] = ()
    names: Mapping[str, str] = field(default_factory=dict)  # the user's, which must be there
    remembered: Mapping[str, str] = field(default_factory=dict)  # a model's, which may be
    spare_without: str = ""  # where this role has no column, the spare columns are read too

    def named(self, role: str) -> str | None:
        """What the user called this role's column, if anything."""
        return _name_in(self.names, role)

    def declined(self, role: str) -> bool:
        """Whether the user said that no column plays this role, now or when training. Ids only
        name the answers, so a table's own are read whatever training did without."""
        remembered = None if role == "id" else _name_in(self.remembered, role)
        return plain(self.named(role) or remembered or "") == NO_COLUMN

    def reads(self, role: str) -> bool:
        if role in self.required:
            return True
        return role in self.optional and not self.declined(role)

    def without(self, roles: Iterable[str]) -> "Columns":
        dropped = set(roles)
        required = [role for role in self.required if role not in dropped]
        optional = [role for role in self.optional if role not in dropped]
        return replace(self, required=required, optional=optional)

    def _candidates(self, role: str) -> list[str]:
        """The names to look for, best first."""
        if name := self.named(role):
            return [name]
        remembered = _name_in(self.remembered, role)
        if remembered and remembered != NO_COLUMN:
            return [remembered, *_synonyms(role)]
        return _synonyms(role)

    def find(self, header: Iterable[str], where: str) -> dict[str, str]:
        """For each role that the header has, the header's own spelling."""
        spellings: dict[str, list[str]] = {}
        for name in header:
            spellings.setdefault(plain(name), []).append(name)
        found = {}
        for role in filter(self.reads, (*self.required, *self.optional)):
            present = [name for name in map(plain, self._candidates(role)) if name in spellings]
            if not present:
                continue
            if len(spellings[present[0]]) > 1:
                raise InputError(f"{where} has two columns named {present[0]!r}. Rename one.")
            found[role] = spellings[present[0]][0]
        if self.spare_without and self.spare_without not in found:
            for name, (spelling, *twins) in spellings.items():
                if name and not twins and spelling not in found.values():
                    found[f"{SPARE}{spelling}"] = spelling
        return found

    def missing(self, found: Iterable[str]) -> list[str]:
        named = [role for role in self.optional if self.named(role) and self.reads(role)]
        return [role for role in (*self.required, *named) if role not in found]

    def require(self, header: Iterable[str], where: str) -> dict[str, str]:
        header = list(header)
        found = self.find(header, where)
        for role in self.missing(found):
            name = self._candidates(role)[0]
            error = MissingColumnError(
                f"{where} has no column {name!r}. Name the right one with --column {role}=NAME. "
                + suggest(name, (str(column)[:40] for column in header))
            )
            error.role = role
            raise error
        return found

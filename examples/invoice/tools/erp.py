"""The provider `erp`: a ledger and payment orders, kept in SQLite. Put your ERP's and your bank's API here."""

import sqlite3
from contextlib import closing
from typing import Any, TypedDict

from chainwright.starter import ToolManager, current_call

_VENDORS = ("acme paper", "globex")
_TABLES = """
CREATE TABLE IF NOT EXISTS entries (key TEXT PRIMARY KEY, number TEXT UNIQUE, vendor TEXT, cents INTEGER);
CREATE TABLE IF NOT EXISTS payments (key TEXT PRIMARY KEY, number TEXT, vendor TEXT, cents INTEGER);
"""


class Booking(TypedDict):
    """An entry in the ledger."""

    entry: str


class Payment(TypedDict):
    """A payment order. The bank reports its result under this id."""

    id: str


def known_vendor(name: str) -> bool:
    """Say whether we buy from this vendor."""
    return name.strip().casefold() in _VENDORS


def seen(number: str) -> bool:
    """Say whether an invoice with this number is booked."""
    return bool(_execute("SELECT 1 FROM entries WHERE number = ?", number))


def book(number: str, vendor: str, total: float) -> Booking:
    """Enter an invoice in the ledger. This fails if another run has booked it since it was checked."""
    key = current_call().idempotency_key
    _execute("INSERT INTO entries VALUES (?, ?, ?, ?) ON CONFLICT (key) DO NOTHING", key, number, vendor, _cents(total))
    return {"entry": key}


def unbook(entry: str) -> None:
    """Take an entry out of the ledger."""
    _execute("DELETE FROM entries WHERE key = ?", entry)


def pay(number: str, vendor: str, total: float) -> Payment:
    """Order the bank to pay an invoice."""
    key = current_call().idempotency_key
    _execute("INSERT OR IGNORE INTO payments VALUES (?, ?, ?, ?)", key, number, vendor, _cents(total))
    ((row,),) = _execute("SELECT rowid FROM payments WHERE key = ?", key)
    return {"id": f"payment-{row}"}


def _cents(amount: float) -> int:
    return round(amount * 100)


def _execute(statement: str, *values: Any) -> list[Any]:
    with closing(sqlite3.connect("erp.db")) as erp, erp:
        erp.executescript(_TABLES)
        return erp.execute(statement, values).fetchall()


def register(manager: ToolManager) -> None:
    manager.tool(known_vendor, read_only=True)
    manager.tool(seen, read_only=True)
    manager.tool(unbook, idempotent=True)
    # After a crash in one of these an operator is asked. Running it again is safe: it acts once for each key.
    manager.tool(book)
    manager.tool(pay)

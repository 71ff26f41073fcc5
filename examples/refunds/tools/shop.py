"""The provider `shop`: orders and refunds, kept in SQLite. Put your shop's and your payment service's API here."""

import sqlite3
from contextlib import closing
from typing import Any

from chainwright.starter import ToolManager, current_call

_SAMPLE = """
CREATE TABLE IF NOT EXISTS orders (id INTEGER PRIMARY KEY, email TEXT, item TEXT, cents INTEGER);
CREATE TABLE IF NOT EXISTS refunds (key TEXT PRIMARY KEY, order_id INTEGER, cents INTEGER);
INSERT OR IGNORE INTO orders VALUES
    (1001, 'customer@example.com', 'mug', 1850), (1002, 'customer@example.com', 'espresso machine', 42000);
"""
_ORDER = """
SELECT item, cents - (SELECT TOTAL(cents) FROM refunds WHERE order_id = orders.id), email FROM orders WHERE id = ?
"""


def find_order(order_id: int, email: str) -> dict[str, Any]:
    """Look up one of a customer's orders, and how much of it can still be refunded."""
    with closing(_open()) as shop:
        order = shop.execute(_ORDER, (order_id,)).fetchone()
    if order is None or order[2] != email.strip().lower():
        raise ValueError(f"{email} has no order {order_id}")
    return {"order_id": order_id, "item": order[0], "refundable": order[1] / 100}


def refund(order_id: int, amount: float) -> dict[str, Any]:
    """Pay money back for an order."""
    key, cents = current_call().idempotency_key, round(amount * 100)
    with closing(_open()) as shop, shop:
        shop.execute("BEGIN IMMEDIATE")
        if shop.execute("SELECT 1 FROM refunds WHERE key = ?", (key,)).fetchone() is None:
            order = shop.execute(_ORDER, (order_id,)).fetchone()
            if order is None or not 0 < cents <= order[1]:
                raise ValueError(f"{amount:.2f} cannot be refunded for order {order_id}")
            shop.execute("INSERT INTO refunds VALUES (?, ?, ?)", (key, order_id, cents))
    return {"order_id": order_id, "amount": cents / 100}


def _open() -> sqlite3.Connection:
    shop = sqlite3.connect("shop.db")
    shop.executescript(_SAMPLE)
    return shop


def register(manager: ToolManager) -> None:
    manager.tool(find_order, read_only=True)
    # It pays once for each idempotency key, so after a crash the engine may call it again without asking.
    manager.tool(refund, idempotent=True)

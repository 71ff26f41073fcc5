"""The provider `shop`. The customer comes from the run's vars, so no message can make the model act for another."""

from pathlib import Path

from chainwright.starter import ToolManager, current_call

ORDERS = {"ada": {"A-17": "kettle", "A-18": "teapot"}, "bob": {"B-52": "ring"}}


def my_orders() -> dict[str, str]:
    """List the customer's orders by number."""
    return ORDERS.get(current_call().vars["customer"], {})


def refund(number: str) -> str:
    """Refund one of the customer's orders."""
    if number not in my_orders():
        raise ValueError(f"the customer has no order {number}")
    with Path("refunds.log").open("a", encoding="utf-8") as log:
        print(number, current_call().run_id, file=log)
    return f"Order {number} is refunded."


def register(manager: ToolManager) -> None:
    manager.tool(my_orders, read_only=True)
    manager.tool(refund)

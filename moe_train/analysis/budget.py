"""Runs a model with paths at another budget than the one that it trained at."""

from collections.abc import Callable

from moe_train.errors import UserError
from moe_train.routing.paths import PathRouter, bisect

_ROUNDS = 14
_HIGHEST_PRICE = 2**20


def set_budget(routers: list[PathRouter], mean_cost: Callable[[], float], budget: float) -> None:
    """Give the routers the price at which `mean_cost`, which runs the model, meets the budget."""
    if not routers[0].is_free():
        raise UserError(
            "this model's tokens all take one path, by model.paths.force or because its warm-up "
            "is not over, so no price can meet a budget"
        )

    def set_price(price: float) -> None:
        for router in routers:
            router.price.fill_(price)

    def cost_at(price: float) -> float:
        set_price(price)
        return mean_cost()

    bound = 1.0
    while bound < _HIGHEST_PRICE and not cost_at(bound) <= budget <= cost_at(-bound):
        bound *= 4
    set_price(bisect(cost_at, budget, bound, _ROUNDS))

"""Runs a model with paths at another budget than it trained at."""

from collections.abc import Callable

from moe_train.errors import UserError
from moe_train.routing.paths import PathRouter, bisect

_ROUNDS = 14


def set_budget(routers: list[PathRouter], mean_cost: Callable[[], float], budget: float) -> None:
    """Find the price at which `mean_cost`, which runs the model, meets the budget."""
    if not routers[0].is_free():
        raise UserError(
            "this model's tokens all take one path, by model.paths.force or because its warm-up "
            "is not over, so no price can meet a budget"
        )

    def cost_at(price: float) -> float:
        for router in routers:
            router.price.fill_(price)
        return mean_cost()

    reach = 1.0
    while reach < 2**20 and not cost_at(reach) <= budget <= cost_at(-reach):
        reach *= 4
    cost_at(bisect(cost_at, budget, reach, _ROUNDS))

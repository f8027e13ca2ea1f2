"""Training recipes. Each recipe's module has its `--recipe` name and exports its class as `RECIPE`."""

from importlib import import_module

from misfit_ros.training.recipe import Recipe


def load_recipe_class(name: str) -> type[Recipe]:
    recipe: type[Recipe] = import_module(f"{__name__}.{name}").RECIPE
    return recipe

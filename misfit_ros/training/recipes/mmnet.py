"""The `mmnet` recipe: trains MM-Net with the shared fusion losses, since its authors did not publish theirs."""

from torch import Tensor

from misfit_ros.networks.mm_net import MMNet
from misfit_ros.training.objective import FusionBatch
from misfit_ros.training.recipe import TrainingJob
from misfit_ros.training.recipes.fusion import FusionRecipe, create_gated_network, load_teacher


class MMNetRecipe(FusionRecipe):
    defaults = {"train.steps": 3000, "train.learning_rate": 4e-3}  # noqa: RUF012

    def __init__(self, job: TrainingJob) -> None:
        """Create the network with the frozen gate of `train.teacher`, if that is of the same kind and resolution."""
        teacher, width = load_teacher(job), job.settings.train.width
        gate_config = {name: value for name, value in teacher.config.items() if name.endswith("gate_width")}
        network = create_gated_network(
            job, MMNet, width=width, person_gate_width=gate_config.get("person_gate_width", width)
        )
        if type(network.gate) is type(teacher.gate) and "working_scale" not in teacher.config:
            network.gate, network.config = teacher.gate, network.config | gate_config
        super().__init__(job, network)

    def forward(self, step: int, *samples: Tensor) -> dict[str, Tensor]:
        return self.compute_shared_losses(step, FusionBatch.from_samples(step, *samples), len(samples[0]))[0]


RECIPE = MMNetRecipe

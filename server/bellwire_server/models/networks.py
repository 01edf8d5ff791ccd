"""All the networks that a learner holds, with their optimisers, as named state."""

from collections.abc import Callable, Mapping
from typing import TypeVar, cast

import grpc
import numpy as np
import torch
from torch import Tensor

from bellwire.errors import Error
from bellwire.tensors import Array
from bellwire_server.devices import to_array
from bellwire_server.models.flat import Flat
from bellwire_server.models.optimizers import Optimizer
from bellwire_storage.records import within

Network = TypeVar("Network", bound=Flat)

# The groups of a checkpoint that start from zero if they are absent.
OPTIMIZER, TRACKED = "optimizer", "tracked"


class Networks:
    """Networks by name. Whatever is added here is initialised, saved, restored and undone with the rest.

    A checkpoint has these tensors, each with its own shape:

        NETWORK/TENSOR                      a network's weights and normalisers
        optimizer/NETWORK/TENSOR/SLOT       an optimiser's numbers for a tensor, such as Adam's "mean"
        optimizer/NETWORK/PART/COUNT        its counts for a whole part, such as Adam's "steps"
        tracked/NETWORK/BUFFER              statistics that learning needs and answers do not
    """

    def __init__(self) -> None:
        # The optimisers, keyed by the name of the part that each trains. Part names are unique across
        # networks.
        self.optimizers: dict[str, Optimizer] = {}
        # Every tensor that an update may change.
        self.state: list[Tensor] = []
        self._networks: dict[str, Flat] = {}
        self._originals: dict[str, Flat] = {}
        self._groups: dict[str, dict[str, Tensor]] = {OPTIMIZER: {}, TRACKED: {}}

    def trained(self, name: str, build: Callable[[], Network]) -> Network:
        """The network of that name. It is built when first asked for, with an optimiser for each part."""
        if name not in self._networks:
            network = self._add(name, build())
            for part in network.parts:
                self.optimizers[part] = optimizer = network.optimizer_for(part)
                self.state += [*optimizer.slots.values(), *optimizer.counts.values()]
                counts = {f"{part}/{count}": tensor for count, tensor in optimizer.counts.items()}
                self._groups[OPTIMIZER] |= _under(name, optimizer.named_state() | counts)
            self.state += network.tracked().values()
            self._groups[TRACKED] |= _under(name, network.tracked())
        return cast(Network, self._networks[name])

    def copy(self, name: str, original: Network, build: Callable[[], Network]) -> Network:
        """A network with no optimiser, such as a target network, that begins as a copy of `original`."""
        if name not in self._networks:
            self._add(name, build())
            self._originals[name] = original
        return cast(Network, self._networks[name])

    def initialize(self, random: np.random.Generator) -> None:
        for name, network in self._networks.items():
            if name not in self._originals:
                network.initialize(random)
        self.reset_copies()

    def reset_copies(self) -> None:
        for name, original in self._originals.items():
            self._networks[name].flat.copy_(original.flat)

    def save(self) -> dict[str, Array]:
        return {
            f"{group}/{name}": to_array(tensor)
            for group, tensors in self._groups.items()
            for name, tensor in tensors.items()
        }

    def restore(self, saved: dict[str, Array]) -> None:
        """Takes on the groups that were saved, or refuses them all if one does not fit.

        A trained network must be there. A copy that is absent takes its original's weights, and absent
        optimisers and tracked statistics start from zero.
        """
        optional = {OPTIMIZER, TRACKED, *self._originals}
        found = {group: within(group, saved) for group in self._groups}
        found = {group: arrays for group, arrays in found.items() if arrays or group not in optional}
        for group, arrays in found.items():
            check_layout(group, arrays, self._groups[group])
        for group, tensors in self._groups.items():
            if group in found:
                for name, tensor in tensors.items():
                    tensor.copy_(torch.from_numpy(found[group][name]))
            elif group in self._originals:
                self._networks[group].flat.copy_(self._originals[group].flat)
            else:
                for tensor in tensors.values():
                    tensor.zero_()

    def _add(self, name: str, network: Flat) -> Flat:
        self._networks[name] = network
        self._groups[name] = network.named(network.flat)
        self.state.append(network.flat)
        return network


def check_layout(group: str, saved: Mapping[str, Array], expected: Mapping[str, Tensor]) -> None:
    """Refuses a checkpoint's group unless it has each of the expected tensors, in its shape."""
    for name, tensor in expected.items():
        if name not in saved or saved[name].shape != tensor.shape:
            found = f"has shape {saved[name].shape}" if name in saved else "is missing"
            raise Error(
                grpc.StatusCode.DATA_LOSS,
                f"the checkpoint does not fit: {group}/{name} {found}; expected {tuple(tensor.shape)}",
            )


def _under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {f"{prefix}/{name}": tensor for name, tensor in tensors.items()}

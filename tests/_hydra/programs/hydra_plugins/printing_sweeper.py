"""A sweeper that launches in two rounds, as an optimiser does, and prints what it gets back."""

from hydra.core.config_store import ConfigStore
from hydra.core.plugins import Plugins
from hydra.plugins.sweeper import Sweeper


class Printing(Sweeper):
    def setup(self, **parts):
        self.launcher = Plugins.instance().instantiate_launcher(**parts)

    def sweep(self, arguments):
        first = self.launcher.launch([["+x=21"], ["+x=raise"], ["+x=picky"], ["+x=killed"]], 0)
        for result in (*first, *self.launcher.launch([["+x='$(a) b'"]], 4)):
            print(result.status.name, repr(result._return_value))


ConfigStore.instance().store("printing", {"_target_": f"{__name__}.Printing"}, group="hydra/sweeper")

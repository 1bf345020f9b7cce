"""Every form of adapter on experts, in one batch, against a merge by hand."""

import copy

import pytest
import torch

from lorafleet_adapters import artifact
from lorafleet_server.lora import binding
from lorafleet_server.models.families.pretrained import model_config
from lorafleet_server.models.spec import ModelError
from support import models
from support.engines import Driver, model_on, prompt
from support.ranks import Ranks, stop_followers

pytestmark = pytest.mark.slow

EXPERTS, HIDDEN, INNER, SCALE = 5, 72, 20, 1.5
GATE_UP, DOWN = (f"layers.0.mlp.experts.{name}_proj" for name in ("gate_up", "down"))
SIZES = {"num_local_experts": EXPERTS, "num_experts_per_tok": 2, "intermediate_size": INNER}
# By module and pair: the experts that it is for, its rank, and the factors that they share.
FORMS = {
    "stacked": {GATE_UP: {"low_rank": (None, 3, "")}, DOWN: {"low_rank": (None, 2, "")}},
    "some": {GATE_UP: {"low_rank": ([1, 4], 4, "")}, DOWN: {"low_rank": ([0], 40, "")}},
    "halves": {GATE_UP: {"gate": ([0, 2, 3], 2, ""), "up": ([1, 2], 5, "")}},
    "shared": {
        GATE_UP: {"up": ([0, 1, 2, 3, 4], 4, "a")},
        DOWN: {"low_rank": ([1, 2, 4], 4, "b")},
    },
}


class Case:
    """A base, and artifacts for it, each with the model that merging it gives."""

    def __init__(self, folder, family):
        self.base = models.make_base(folder / "base", family=family, head_dim=12, **SIZES)
        self._folder, self._is_gpt_oss = folder, family == "gpt_oss"
        self.paths, self.oracles = {}, {None: models.oracle(self.base)}
        for name, form in FORMS.items():
            self._add(name, form)
        self._add("saved", FORMS["some"], saved=[1, 3])

    def _add(self, name, form, saved=()):
        merged, modules = copy.deepcopy(self.oracles[None]), {}
        for module, pairs in form.items():
            weight = merged.get_parameter(f"model.{module}").data
            weight, parts = weight.mT if self._is_gpt_oss else weight, {}
            if saved:
                weight[saved] += 0.1 * torch.randn_like(weight[saved])
                parts["replace"] = weight.clone()
            for pair, (ids, rank, shared) in pairs.items():
                own, experts = weight[:, self._rows(pair)], ids or list(range(EXPERTS))
                a = torch.randn(1 if "a" in shared else len(experts), rank, own.shape[2]) / 8
                b = torch.randn(1 if "b" in shared else len(experts), own.shape[1], rank) / 8
                own[experts] += SCALE * b @ a
                parts |= {f"{pair}.a": a, f"{pair}.b": b}
                parts |= {f"{pair}.experts": torch.tensor(ids)} if ids else {}
            modules[module] = parts
        biases = [f"{GATE_UP}_bias", f"{DOWN}_bias", "layers.0.mlp.router.bias"]
        for module in biases if saved and self._is_gpt_oss else ():
            bias = merged.get_parameter(f"model.{module}").data
            modules[module] = {"replace": bias.add_(0.3 * torch.randn_like(bias))}
        arrays = {m: {p: t.numpy() for p, t in parts.items()} for m, parts in modules.items()}
        self.paths[name], self.oracles[name] = self._folder / name, merged
        artifact.write(artifact.Contents(arrays, dict.fromkeys(form, SCALE)), self.paths[name])

    def _rows(self, pair):
        if self._is_gpt_oss:
            return {"gate": slice(0, None, 2), "up": slice(1, None, 2)}.get(pair, slice(None))
        return {"gate": slice(INNER), "up": slice(INNER, None)}.get(pair, slice(None))


@pytest.fixture(scope="module", params=["mixtral", "gpt_oss"])
def case(request, tmp_path_factory):
    yield Case(tmp_path_factory.mktemp(request.param), request.param)
    stop_followers()


DRIVERS = {
    "native": lambda base: Driver(base, model_impl="vllm"),
    "transformers": lambda base: Driver(base, model_impl="transformers"),
    "two ranks": lambda base: Ranks(base, 2),
}


@pytest.mark.parametrize("kind", DRIVERS)
def test_every_form_answers_as_its_merge_with_and_without_saved_experts_beside_it(case, kind):
    driver = DRIVERS[kind](case.base)
    for name, path in case.paths.items():
        driver.bring_in(driver.add_artifact(name, path))
    for names in ([None, *FORMS], ["stacked", "saved", None]):
        answers = {name: driver.submit(prompt(0, 14), name, max_tokens=3) for name in names}
        driver.finish()
        for name, answer in answers.items():
            assert answer.distance(case.oracles[name]) < models.TOLERANCE["float32"], name
            assert not name or answer.distance(case.oracles[None]) > 1e-3, name


def test_arena_holds_only_the_experts_that_are_changed_and_a_shared_factor_once(case):
    model, directory = model_on("native-float32", case.base), 2 * EXPERTS
    sizes = {name: binding.measure(path, model).sizes for name, path in case.paths.items()}
    some = 2 * 4 * (HIDDEN + 2 * INNER) + 40 * (INNER + HIDDEN)
    assert sum(sizes["some"].values()) == some + 2 * directory
    shared = 4 * (HIDDEN + 5 * INNER) + 4 * (3 * INNER + HIDDEN)
    assert sum(sizes["shared"].values()) == shared + 2 * directory
    saved = {tensor for module, tensor in sizes["saved"].keys() - sizes["some"] if module == DOWN}
    assert saved == {"replace.1", "replace.3"}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"n_group": 3}, "8 experts do not make 3 equal groups"),
        ({"n_group": 4, "topk_group": 1}, "a token takes 3 of 2 experts"),
    ],
)
def test_config_whose_experts_cannot_be_chosen_is_refused(fields, words):
    config = models.make_config("glm4_moe", n_routed_experts=8, num_experts_per_tok=3, **fields)
    with pytest.raises(ModelError, match=words):
        model_config(config, None)

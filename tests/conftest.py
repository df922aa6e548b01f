import asyncio
import gc
import os
import signal
import sys
from contextlib import ExitStack, closing
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from types import SimpleNamespace
from uuid import uuid4

import pytest
from huggingface_hub import constants

from gateway.plugins import discovery
from gateway.settings.schema import PromptCacheSettings
from gateway.testing.scripted import TOKENIZER, ScriptedBackend, ScriptedRunner
from gateway.testing.serving import make_gateway
from gateway_common.cores import usable_cores
from tests.support.agents import Speaker
from tests.support.checkpoints import byte_tokenizer, confine_to_letters, save_checkpoint
from tests.support.lazy import torch, transformers
from tests.support.process import PROMPTS_VARIABLE
from tests.support.reference import SMOL, Reference
from tests.support.server import BACKENDS, Client, float32, running

os.environ["TRITON_INTERPRET"] = "1"  # Kernels then run on CPU tensors.
# A job in a script's background starts with SIGINT ignored, and the tests' programs inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

ENGINES = {"torch", "transformers", "llama_cpp"}
MODEL_FIXTURES = {"reference", "both", "mini_folder", "toy", "load"}
# All that they test needs a model or a large library, which they import at once.
MODEL_PATHS = [
    "backends/kernels",
    "backends/llama_cpp",
    "backends/tensorrt",
    "backends/torch",
    "backends/test_adapters.py",
    "backends/test_auto.py",
    "backends/test_conformance.py",
    "backends/test_conversations.py",
    "backends/test_damage.py",
    "backends/test_differential.py",
    "backends/test_drafts.py",
    "backends/test_folders.py",
    "backends/test_images.py",
    "backends/test_memory.py",
    "backends/test_interchange.py",
    "backends/test_mlx.py",
    "gateway/api/test_clients.py",
    "gateway/api/test_prompt_embeds.py",
    "gateway/pipeline",
    "gateway/workers",
    "plugins/dialects",
    "plugins/speech",
    "plugins/test_embeddings.py",
    "plugins/test_local_models.py",
    "plugins/test_matrix.py",
    "plugins/test_playground.py",
    "plugins/test_rerank.py",
]


def pytest_addoption(parser):
    parser.addoption(
        "--quick", action="store_true", help="leave out slow tests, and any with a model"
    )


def pytest_ignore_collect(collection_path, config):
    paths = (Path(__file__).parent / path for path in MODEL_PATHS)
    return True if config.getoption("quick") and collection_path in paths else None


def pytest_collection_modifyitems(config, items):
    if config.getoption("quick"):
        assert not ENGINES & sys.modules.keys(), "Import engines from tests.support.lazy."
        slow = {
            item
            for item in items
            if item.get_closest_marker("slow") or MODEL_FIXTURES.intersection(item.fixturenames)
        }
        config.hook.pytest_deselected(items=list(slow))
        items[:] = [item for item in items if item not in slow]


@pytest.fixture(autouse=True)
def _quick_imports_no_engine(pytestconfig):
    absent = ENGINES - sys.modules.keys()
    yield
    if pytestconfig.getoption("quick"):
        assert not absent & sys.modules.keys(), "This test needs `@pytest.mark.slow`."


def pytest_configure(config):
    """Gives each xdist worker its own cores. Engines' threads spin, so sharing is far slower."""
    if (worker := getattr(config, "workerinput", None)) and hasattr(os, "sched_setaffinity"):
        cores = sorted(os.sched_getaffinity(0))
        index = int(worker["workerid"].removeprefix("gw")) % len(cores)
        os.sched_setaffinity(0, cores[index :: worker["workercount"]])
        if not config.getoption("quick"):
            torch.set_num_threads(usable_cores())


def pytest_collection_finish():
    """Otherwise the collector would scan the libraries' objects again and again."""
    gc.freeze()
    gc.set_threshold(10_000, 10, 100)


def pytest_unconfigure():
    gc.unfreeze()  # Or Triton would report its objects as leaked.


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Gives each test empty stores. As a hook, this comes before any fixture's server."""
    base = item.config._tmp_path_factory.getbasetemp()
    os.environ[PROMPTS_VARIABLE] = str(base / "prompts" / uuid4().hex)
    os.environ["XDG_STATE_HOME"] = str(base / "state" / uuid4().hex)


@pytest.fixture
def prompts_folder():
    return Path(os.environ[PROMPTS_VARIABLE])


@pytest.fixture(scope="session", autouse=True)
def _isolated(tmp_path_factory):
    """Conversions are made afresh, and the developer's own settings stay out."""
    own = tmp_path_factory.getbasetemp()
    shared = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own
    with pytest.MonkeyPatch.context() as patch:
        # The hub's cache would move along with XDG_CACHE_HOME, and downloads are worth keeping.
        patch.setenv("HF_HOME", constants.HF_HOME)
        patch.setenv("XDG_CACHE_HOME", str(shared / "cache"))
        patch.setenv("OLLAMA_MODELS", str(own / "no-ollama"))
        patch.setattr("gateway_local_models.lm_studio.HOMES", ())
        for name in [name for name in os.environ if name.startswith("GATEWAY_")]:
            if name != PROMPTS_VARIABLE:
                patch.delenv(name)
        # Settings that are made in this process read no variables.
        patch.setattr(
            PromptCacheSettings,
            "parent_directory",
            lambda it: Path(it.directory or os.environ[PROMPTS_VARIABLE]),
        )
        yield


@pytest.fixture(scope="session")
def reference():
    return Reference(SMOL)


@pytest.fixture(scope="session")
def both():
    """One server with SmolLM2-135M on each backend, in float32, under the backend's name."""
    with running({"models": {name: float32(SMOL, name) for name in BACKENDS}}) as client:
        yield client


@pytest.fixture(scope="session", params=BACKENDS)
def smol(both, request):
    with closing(Client(both.url, model=request.param)) as client:
        yield client


@pytest.fixture(scope="session")
def mini_folder(tmp_path_factory):
    """SmolLM2's vocabulary and context on a tiny random body, which is many times as fast."""
    folder, tokenizer = (
        tmp_path_factory.mktemp("mini"),
        transformers.AutoTokenizer.from_pretrained(SMOL),
    )
    return save_checkpoint(folder, tokenizer, max_position_embeddings=8192)


@pytest.fixture(scope="session", params=BACKENDS)
def mini(mini_folder, request):
    """The client has transformers' model as `reference`."""
    with running({"models": {"mini": float32(mini_folder, request.param)}}) as client:
        client.reference = Reference(mini_folder)
        yield client


@pytest.fixture(scope="session")
def toy(tmp_path_factory):
    """Gives a tiny random model of an architecture, with the scripted runner's vocabulary."""

    @cache
    def make(model_type="llama"):
        folder = tmp_path_factory.mktemp(model_type)
        return save_checkpoint(folder, byte_tokenizer(), model_type, max_position_embeddings=1024)

    return make


@pytest.fixture
def load():
    """Loads a runner."""
    with ExitStack() as stack:

        def load(source, context_length=None, *, backend="llama_cpp", **options):
            model = {"source": str(source), "backend": backend, "options": options}
            gateway = make_gateway(
                {"models": {"m": model | {"context_length": context_length}}}, {}
            )
            return stack.enter_context(gateway.models[0].plan.open())[1]

        yield load


@pytest.fixture(scope="session", autouse=True)
def _quick_starts_and_stops():
    """Over a thousand servers would each scan the packages, and sleep 0.2 seconds as they stop."""
    hasty = SimpleNamespace(**vars(asyncio) | {"sleep": lambda seconds: asyncio.sleep(seconds / 8)})
    scan = cache(lambda _path, group: entry_points(group=group))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("uvicorn.server.asyncio", hasty)
        patch.setattr(discovery, "entry_points", lambda group: scan(tuple(sys.path), group))
        yield


@pytest.fixture
def serve():
    """Starts a server on a scripted runner, which the client then has as `runner`.

    `others` are further models, by their settings.
    """
    with ExitStack() as stack:

        def start(runner=None, *, model=None, others=None, extra=None, **config):
            runner = runner or ScriptedRunner()
            models = {"fake": {"source": "fake", "backend": "scripted", **(model or {})}}
            models |= {
                name: {"source": name, "backend": "scripted", **own}
                for name, own in (others or {}).items()
            }
            runners = {name: ScriptedRunner() for name in models} | {"fake": runner}
            plugins = {"scripted": ScriptedBackend(**runners), **(extra or {})}
            client = stack.enter_context(running({"models": models, **config}, plugins))
            client.runner, client.runners = runner, runners
            return client

        yield start


@pytest.fixture(
    scope="session",
    params=["scripted", *(pytest.param(name, marks=pytest.mark.slow) for name in BACKENDS)],
)
def fake(request, tmp_path_factory):
    """A server on each backend, for the tests to which it does not matter what the model says."""
    model = {"source": "fake", "backend": "scripted"}
    if request.param in BACKENDS:
        folder = save_checkpoint(tmp_path_factory.mktemp("fake"), byte_tokenizer())
        model = float32(confine_to_letters(folder), request.param) | {"deterministic": True}
    plugins = {"scripted": ScriptedBackend(fake=ScriptedRunner())}
    with running({"models": {"fake": model}}, plugins) as client:
        yield client


@pytest.fixture
def agent(serve):
    """Starts a server on a chat template and a `Speaker`, whose `say` the client has too."""

    def start(template=None, tokenizer=TOKENIZER, *, defaults=None, **config):
        model = {"chat_template": template, "defaults": defaults or {}}
        client = serve(Speaker(tokenizer), model=model, **config)
        client.say = client.runner.say
        return client

    return start

"""The file, the variables and the flags, and what start-up says when they are wrong."""

import os
import socket

import pytest

from gateway.cli import main
from gateway.core import Core
from gateway.settings.sources import Sources
from tests.support.pages import ROOT
from tests.support.process import gateway_process
from tests.support.reference import SMOL
from tests.support.server import Client, float32

MODEL = "models:\n  Smol-1.5:\n    source: a.gguf\n"
EXAMPLES = sorted(ROOT.glob("config/*.yaml"))


@pytest.fixture
def write(tmp_path):
    def write(text, encoding="utf-8"):
        (tmp_path / "gateway.yaml").write_bytes(text.encode(encoding))
        return str(tmp_path / "gateway.yaml")

    return write


def load(**flags):
    return Sources(flags).settings()


def test_without_a_file_one_model_answers_to_any_name(tmp_path):
    [(name, model)] = load().models.items()
    assert name == model.source == "HuggingFaceTB/SmolLM2-360M-Instruct"
    assert model.aliases == ["*"]
    assert list(load(source="/models/tiny-q4.gguf").models) == ["tiny-q4"]
    assert list(load(source="org/repo:q4/tiny.gguf").models) == ["tiny"]
    assert list(load(source=str(tmp_path)).models) == [tmp_path.name]


def test_flags_override_variables_which_override_the_file(write, monkeypatch):
    config = write(MODEL + "server: {port: 1, host: file}")
    assert load(config=config).server.port == 1
    monkeypatch.setenv("GATEWAY_SERVER__PORT", "2")
    assert load(config=config).server.port == 2
    monkeypatch.setenv("GATEWAY_PORT", "3")
    monkeypatch.setenv("GATEWAY_CONFIG", config)
    assert load().server.port == 3
    settings = load(port="0", source="b.gguf", backend="llama_cpp")
    assert (settings.server.port, settings.server.host) == (0, "file")
    assert settings.models["Smol-1.5"].source == "b.gguf"
    assert settings.models["Smol-1.5"].backend == "llama_cpp"


def test_variables_reach_every_level(write, monkeypatch):
    monkeypatch.setenv("GATEWAY_MODELS__SMOL_1_5__OPTIONS__THREADS", "3")
    monkeypatch.setenv("GATEWAY_SERVER__API_KEYS", '["k"]')
    monkeypatch.setenv("GATEWAY_PLUGINS__ECHO", "false")
    settings = load(config=write(MODEL))
    assert int(settings.models["Smol-1.5"].options["threads"]) == 3
    assert settings.server.api_keys[0].key.get_secret_value() == "k"
    assert settings.plugins == {"echo": False}


@pytest.mark.parametrize(("value", "key"), [("secret", "secret"), ("", "d:-v"), (None, "d:-v")])
def test_a_variable_may_have_a_default(write, monkeypatch, value, key):
    if value is not None:
        monkeypatch.setenv("MY_KEY", value)
    [found] = load(config=write('server: {api_keys: ["${MY_KEY:-d:-v}${NO:-}"]}')).server.api_keys
    assert found.key.get_secret_value() == key


@pytest.mark.parametrize(
    "text", ["${K-x}", "${K:?x}", "${K:=x}", "${ K }", "${}", "${K", "${{ K }}", "${A:-${K}}"]
)
def test_what_cannot_be_expanded_stops_start_up_unless_it_is_for_the_model(
    write, monkeypatch, capsys, text
):
    monkeypatch.setenv("K", "k")
    assert main(["config", write(f'server:\n  api_keys: ["{text}"]')]) == 2
    assert "line 2: server.api_keys: `${` must begin" in capsys.readouterr().err
    own = f'    chat_template: "{{{{ a }}}}{text}"\n    defaults: {{stop: ["{text}"]}}'
    [model], kept = load(config=write(MODEL + own)).models.values(), text.replace("${K}", "k")
    assert (model.chat_template, model.defaults) == ("{{ a }}" + kept, {"stop": [kept]})


def test_a_variable_in_the_file_is_text_and_never_yaml(write, monkeypatch, caplog):
    monkeypatch.setenv("GATEWAY_KEY", "a: [b # ${C}")
    monkeypatch.setenv("PORT", "81")
    server = load(config=write("server:\n  port: ${PORT}\n  api_keys: ['x${GATEWAY_KEY}']")).server
    assert (server.port, server.api_keys[0].key.get_secret_value()) == (81, "xa: [b # ${C}")
    assert not caplog.text


def test_variables_that_are_not_ours_do_not_stop_start_up(monkeypatch, caplog):
    monkeypatch.setenv("GATEWAY_PROT", "1")
    monkeypatch.setenv("GATEWAY_PORT", "tcp://10.0.0.1:80")
    assert load().server.port == 8000
    assert "GATEWAY_PROT is not a setting. Did you mean 'GATEWAY_PORT'?" in caplog.text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_false_and_zero_survive_in_any_encoding(write, encoding):
    text = MODEL + "    defaults: {temperature: 0}\nplugins:\n  echo: false\nserver:\n"
    settings = load(config=write(text.replace("\n", "\r\n"), encoding))
    assert settings.plugins == {"echo": False}
    assert settings.models["Smol-1.5"].defaults == {"temperature": 0}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("server:\n  prot: 1", "line 2: server.prot: unknown key. Did you mean 'port'?"),
        ("port: 1", "line 1: port: unknown key. Does it belong under 'server'?"),
        ("server:\n  port: many", "line 2: server.port: should be a valid integer"),
        ("server:\n  port: yes", "line 2: server.port: should be a number"),
        ("server:\n  port:\xa01\n  host: a", "It has a no-break space"),
        ("server:\n  api_keys: secret", "line 2: server.api_keys: should be a valid list"),
        ("server:\n  port: ${NO_SUCH}", "line 2: server.port: the variable NO_SUCH is not set"),
        ("server:\n  port: 1\n  port: 2", "line 3: server.port: this key is repeated"),
        ("server:\n\tport: 1", "line 2: not valid YAML"),
        ("server: 5", "line 1: server: should be a mapping"),
        ("- a", "should be a mapping"),
        ("", "should be a mapping"),
        ("models: {}", "line 1: models: "),
        pytest.param(
            "models: {a: {source: ~nobody-here/a.gguf}}",
            "there is no file ~nobody-here/a.gguf",
            marks=pytest.mark.slow,
        ),
        ("server: {host: é..x}", "cannot listen on é..x"),
        ("models: [a]", "line 1: models: should be a valid dictionary"),
        ("models:\n  a:", "line 2: models.a.source: this is required"),
        (
            "models:\n  a:\n    sorce: x",
            "line 3: models.a.sorce: unknown key. Did you mean 'source'?",
        ),
        (
            MODEL + "    backend: llamacpp",
            "line 4: models.Smol-1.5.backend: no backend 'llamacpp'. Did you mean 'llama_cpp'?",
        ),
        (
            MODEL + "    options: {thread: 1}",
            "options.thread: unknown key. Did you mean 'threads'?",
        ),
        (
            MODEL + "    backend: torch\n    options: {gpu_layers: 1}",
            "options.gpu_layers: this is an option of llama_cpp. Those of torch: threads,",
        ),
        pytest.param(
            MODEL + "    backend: torch",
            "source: the torch backend cannot load this",
            marks=pytest.mark.slow,
        ),
        (MODEL + "    options: {dtype: float32}", "llama_cpp: it refuses the option 'dtype'"),
        (MODEL + "    options: {quantization: q3}", "options.quantization: should be 'f32', 'f16'"),
        pytest.param(
            MODEL + "    options: {quantization: q4}",
            "options.quantization: a GGUF file is used as",
            marks=pytest.mark.slow,
        ),
        (MODEL + "    defaults: {temp: 1, }", "line 4: models.Smol-1.5.defaults.temp: unknown key"),
        (MODEL + "    defaults: {top_p: 2}", "defaults.top_p: should be less than or equal to 1"),
        (MODEL + "    chat_template: no.jinja", "chat_template: is neither Jinja nor a readable"),
        (
            MODEL + "  b: {source: b, aliases: [Smol-1.5]}",
            "line 4: models.b.aliases[0]: 'Smol-1.5'",
        ),
        (
            MODEL + "plugins: {eco: false}",
            "line 4: plugins.eco: no such plugin is installed, and it has no `path`. "
            "Did you mean 'echo'?",
        ),
        (MODEL + "plugins: {echo: {loud: 1}}", "line 4: plugins.echo.loud: unknown key"),
        pytest.param(
            MODEL,
            "line 3: models.Smol-1.5.source: there is no file a.gguf",
            marks=pytest.mark.slow,
        ),
        ("models: {a: {source: 'parrot://'}}", "models.a.source: no backend serves"),
    ],
)
def test_a_wrong_setting_stops_start_up_and_says_where_it_is(write, capsys, text, expected):
    config = write(text)
    port = [] if "port" in text else ["--port", "0"]
    assert main(["serve", "--config", config, *port]) == 2
    message = capsys.readouterr().err
    assert message.startswith(f"gateway: {config}")
    assert expected in message


def test_a_wrong_variable_or_flag_is_named(monkeypatch, capsys):
    assert main(["serve", "--backend", "lama_cpp"]) == 2
    assert "the command line: " in capsys.readouterr().err
    assert main(["serve", "--config", "nothing.yaml"]) == 2
    assert "nothing.yaml: No such file" in capsys.readouterr().err
    monkeypatch.setenv("GATEWAY_SERVER__PROT", "1")
    assert main(["serve"]) == 2
    assert "GATEWAY_SERVER__PROT: server.prot: unknown key" in capsys.readouterr().err
    monkeypatch.setenv("GATEWAY_SERVER__API_KEYS", "abc")
    assert main(["serve"]) == 2
    assert "GATEWAY_SERVER__API_KEYS" in capsys.readouterr().err


def test_a_taken_port_is_reported_before_any_model_loads(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", "missing.gguf", "--port", str(taken.getsockname()[1])]) == 2
    assert "Address already in use" in capsys.readouterr().err


def test_the_file_alone_starts_a_server_and_a_cached_model_needs_no_network(write, smol):
    text = f"models:\n  smol: {float32(SMOL, smol.model)}\n"
    config = write(text + "plugins:\n  echo: false")
    with socket.create_server(("127.0.0.1", 0)) as hub:
        hub.setblocking(False)
        environment = os.environ | {"HF_ENDPOINT": f"http://127.0.0.1:{hub.getsockname()[1]}"}
        with gateway_process("--config", config, env=environment) as process:
            client = Client(process.url)
            assert client.error(prompt="Hello", echo=True)["param"] == "echo"
            assert client.reply(model="smol", prompt="Hello", echo=False, max_tokens=1)["choices"]
        with pytest.raises(BlockingIOError):
            hub.accept()
    assert process.popen.returncode == 0


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
def test_the_example_files_are_valid(path, monkeypatch):
    for name in ("ADMIN_KEY", "TEAM_KEY", "GPU_A", "GPU_B", "GPU_KEY"):
        monkeypatch.setenv(name, name.lower())
    assert Core(load(config=str(path))).settings.models


@pytest.mark.parametrize("name", ["GATEWAY_API_KEY", "GATEWAY_SERVER_API_KEYS", "GATEWAY_TOKEN"])
def test_a_misspelt_variable_for_a_key_does_not_leave_the_server_open(monkeypatch, capsys, name):
    monkeypatch.setenv(name, "hunter2")
    assert main(["serve", "absent.gguf", "--port", "0"]) == 2
    error = capsys.readouterr().err
    assert (f"{name} is not a setting, and" in error, "hunter2" in error) == (True, False)
    sources = Sources({"api_key": ["k"]})
    sources.require_intended_keys(sources.settings())


def test_kubernetes_own_variables_do_no_harm(monkeypatch, caplog):
    for name in ("SERVICE_HOST", "AUTH_SERVICE_PORT", "AUTH_PORT", "KEYS_PORT_80_TCP_ADDR"):
        monkeypatch.setenv(f"GATEWAY_{name}", "tcp://10.0.0.1:80")
    sources = Sources({})
    sources.require_intended_keys(sources.settings())
    assert not caplog.text


def test_a_key_whose_last_model_is_deleted_may_use_none(write):
    config = write(MODEL + "server:\n  api_keys:\n    - key: k\n      models:\n")
    assert list(load(config=config).server.api_keys[0].models) == []

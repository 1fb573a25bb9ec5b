"""An Ollama store as a model folder: its names, and all that a Modelfile adds to the weights."""

from contextlib import closing

import gguf
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from loadstone.formats.go_template import to_jinja
from loadstone.formats.lora_gguf import write_lora_gguf
from loadstone.generation.sandbox import TemplateError, TemplateSandbox
from loadstone.message import Message, Text
from loadstone.models.catalog.scan import Catalog
from loadstone.settings import Limits
from tests.runtimes.test_pictures import assert_matches
from tests.support import models
from tests.support.adapters import IDS, with_lora
from tests.support.client import HELLO, chat, complete, prompt_logprobs, say
from tests.support.data import TINY_LLAMA, mean_difference
from tests.support.ollama import add_blob, add_model, manifest_of, running_ollama
from tests.support.seeing import blotches, seeing_model, start_reply

pytestmark = pytest.mark.no_torch

TEMPLATES = (
    "{{ if .System }}<<{{ .System }}>>\n{{ end }}Q: {{ .Prompt }}\nA:",
    "{{- if .System }}{{ .System }} {{ end }}{{ if .Prompt }}[{{ .Prompt }}]{{ end }} {{ .Response }}</s>\n",
    """{{- /* the system text joins the last question */ -}}
{{- $pending := "" }}{{ $count := len .Messages }}
{{- range $i, $turn := .Messages }}
{{- $last := eq (len (slice $.Messages $i)) 1 }}
{{- if eq .Role "system" }}{{ $pending = .Content }}{{ continue }}
{{- else if and (eq $turn.Role "user" "tool") (not $.Tools) }}<u {{ $i }}/{{ $count }}>
{{ if and $last $pending }}{{ $pending }}{{ "\\n" }}{{ end }}{{ .Content }}}}{%
{{ else }}{{ with .Content }}<a>{{ . }}{{ else }}nothing{{ end }}
{{- range .ToolCalls }}{{ printf "%s" .Function.Name }}{{ json .Function.Arguments }}{{ end }}
{{ end }}
{{- if and $last (ne .Role `assistant`) }}<a>{{ (index $.Messages 0).Role | len }}{{ end }}
{{- end }}{{ if gt $count 2 }}é{{ .System }}{{ end }}""",
)
CHATS = (
    ["user: Hi"],
    ["system: Be brief.", "user: Hi", "assistant: Hello", "user: {{ 1 }}", "user: And?"],
    ["user: Hi", "assistant: Hello", "system: Now shout.", "user: Go", "assistant: I"],
)


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return models.write_gguf(tmp_path_factory.mktemp("weights") / "tiny.gguf")


@pytest.fixture(scope="module")
def sandbox():
    with closing(TemplateSandbox(Limits(template_seconds=60))) as running:
        yield running


def small_gguf(path, architecture, tensor, kind="model"):
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_type(kind)
    writer.add_block_count(1)
    writer.add_tensor(tensor, np.zeros((4, 32), np.float32))
    return models.finish_gguf(writer, path)


@pytest.mark.slow
def test_against_ollama_itself(tmp_path, weights, sandbox):
    projector = small_gguf(tmp_path / "eyes.gguf", "clip", "v.patch_embd.weight", "projector")
    with running_ollama(tmp_path) as ollama:
        ollama.create("ada/Seer:q8", f"FROM {weights}\nFROM {projector}")
        ollama.create("hf.co/org/Tiny-GGUF:Q4_K_M", f"FROM {weights}\nPARAMETER repeat_penalty 1.25")
        for number, template in enumerate(TEMPLATES):
            ollama.create(f"t{number}", f'FROM {weights}\nTEMPLATE """{template}"""')
        catalog = Catalog([ollama.store.parent])
        entries = {entry.name: entry for entry in catalog.scan()}
        assert entries.keys() == {one["name"] for one in ollama.http.get("/api/tags").json()["models"]}
        assert {(entry.store, entry.problem) for entry in entries.values()} == {("Ollama", None)}
        assert [name for name, entry in entries.items() if entry.sees] == ["ada/Seer:q8"]
        assert entries["ada/Seer:q8"].projector.read_bytes() == projector.read_bytes()
        assert entries["hf.co/org/Tiny-GGUF:Q4_K_M"].sampling_defaults["repetition_penalty"] == 1.25
        for name in (f"t{number}" for number in range(len(TEMPLATES))):
            for lines in CHATS:
                messages = [dict(zip(("role", "content"), line.split(": "), strict=True)) for line in lines]
                body = {"model": name, "messages": messages, "stream": False, "_debug_render_only": True}
                wanted = ollama.http.post("/api/chat", json=body).json()["_debug_info"]["rendered_template"]
                assert sandbox.render(catalog.get(name).modelfile.template, {"messages": messages}) == wanted


def test_names_in_both_layouts(tmp_path, weights):
    add_model(tmp_path, "old:latest", model=weights)
    add_model(tmp_path, "both:1b", model=weights, system="Before")
    add_blob(tmp_path, small_gguf(tmp_path / ".orphan", "llama", "blk.0.attn_q.weight"))
    catalog = Catalog([tmp_path])
    for spelling in ("old", "OLD:latest", "library/old", "registry.ollama.ai/library/old:latest"):
        assert catalog.get(spelling).name == "old:latest"
    assert catalog.find("both") is None  # it has no such tag

    add_model(tmp_path, "both:1b", under="manifests-v2/ollama.com/library", model=weights, system="After")
    forms = [
        {"format": "safetensors", "runner": "mlx", "digest": add_blob(tmp_path, manifest_of(tmp_path, tensor="0"))}
    ]
    forms.append(
        {"format": "gguf", "runner": "llamacpp", "digest": add_blob(tmp_path, manifest_of(tmp_path, model=weights))}
    )
    add_model(tmp_path, "new:v1", {"manifests": forms}, under="manifests-v2/box%3A5000/ada")
    found = {entry.name: (entry.modelfile.system, entry.problem) for entry in catalog.scan()}
    assert found == {"old:latest": ("", None), "both:1b": ("After", None), "box:5000/ada/new:v1": ("", None)}


def test_each_fault_is_named_and_spares_the_other_models(tmp_path, weights):
    store, layer = tmp_path / "store", {"mediaType": "application/vnd.ollama.image.model"}
    faults = {
        "no SHA-256": {"manifest": {"layers": [layer | {"digest": "../../tiny.gguf"}]}},
        "lacks its model layer": {"manifest": {"layers": [layer | {"digest": "sha256:" + "0" * 64}]}},
        "not laid out": {"manifest": {"layers": [1]}},
        "its own servers": {"manifest": {"layers": None}},
        "MLX": {"tensor": "0"},
        "not valid JSON": {"model": weights, "params": "{"},
        "unknown role": {"model": weights, "messages": [{"role": []}]},
        "a layout of its own": {"model": small_gguf(tmp_path / "joined", "gemma3", "v.blk.0.attn_q.weight")},
    }
    for number, layers in enumerate(faults.values()):
        add_model(store, f"bad:{number}", **layers)
    odd = {"temperature": "hot", "top_p": float("nan"), "stop": [1, "", "END"], "num_predict": -1, "num_gpu": 0}
    add_model(store, "good:latest", model=weights, params=odd)
    *bad, good = Catalog([store]).scan()
    for entry, words in zip(bad, faults, strict=True):
        assert words in entry.problem
    assert (good.problem, good.modelfile.stop, good.modelfile.max_tokens) == (None, ("END",), None)
    assert all(name in good.modelfile.notes[0] for name in ("temperature", "top_p", "num_gpu"))


_GO_WORDS = '{{ }} {{- -}} if else end range with $a , := = ( ) | . .Messages .Prompt eq len slice 1 " ` /* */ {% é'


@given(st.lists(st.sampled_from(_GO_WORDS.split()), max_size=14).map(" ".join))
def test_any_template_renders_or_is_refused_in_words(sandbox, source):
    try:
        text = sandbox.render(to_jinja(source), {"messages": HELLO})
    except TemplateError:
        assert "{{" in source
    else:
        assert text == source or "{{" in source


def test_a_modelfile_holds_unless_the_request_says_otherwise(server, weights):
    def ask(model, messages=HELLO, **options):
        body = {"model": model, "messages": messages, "stream": False, "options": options}
        answer = server.http.post("/api/chat", json=body).json()
        return answer["message"]["content"], answer["prompt_eval_count"]

    examples = [{"role": "user", "content": "Ahoy"}, {"role": "assistant", "content": "Arr"}]
    pirate, poet = ([{"role": "system", "content": text}] for text in ("You are a pirate.", "Rhyme."))
    sampling = {"temperature": 1.5, "top_k": 30, "top_p": 1, "repeat_penalty": 1.3, "seed": 7, "num_predict": 20}
    layers = {"model": weights, "system": pirate[0]["content"], "messages": examples}
    add_model(server.models, "pirate:latest", params=sampling | {"num_ctx": 512}, **layers)

    usual = ask("llama.gguf", [*pirate, *examples, *HELLO], **sampling)
    greedy = ask("llama.gguf", [*poet, *examples, *HELLO], **sampling | {"temperature": 0, "num_predict": 5})
    bare = ask("llama.gguf", [*examples, *HELLO], **sampling)
    assert ask("pirate") == usual
    assert (server.info()["model_name"], server.info()["context_length"]) == ("pirate:latest", 512)
    assert ask("pirate", [*poet, *HELLO], temperature=0, num_predict=5) == greedy
    assert ask("pirate", [{"role": "system", "content": ""}, *HELLO]) == bare
    assert say(server, model="pirate:latest", temperature=None) == usual[0]

    stop = usual[0][8:11]  # as `ollama create` changes a model that is loaded
    add_model(server.models, "pirate:latest", params=sampling | {"stop": [stop]}, **layers)
    assert ask("pirate")[0] == usual[0].partition(stop)[0]
    assert ask("pirate", stop=["never said"]) == usual


def test_its_adapter_is_applied_and_its_template_stands_in(server, tmp_path, monkeypatch):
    monkeypatch.setattr(gguf.GGUFWriter, "add_chat_template", lambda *_: None)
    bare = models.write_gguf(tmp_path / "bare.gguf")
    wanted = with_lora(TINY_LLAMA, tmp_path / "lora")
    write_lora_gguf(tmp_path / "lora", [bare], tmp_path / "lora.gguf", lambda *_: None)
    add_model(server.models, "tuned:latest", model=bare, adapter=tmp_path / "lora.gguf", template=TEMPLATES[0])
    assert mean_difference(prompt_logprobs(server, IDS, model="tuned"), wanted) < 0.005
    reply = chat(server, [{"role": "system", "content": "Hm"}, *HELLO], max_tokens=8)
    text = complete(server, "<<Hm>>\nQ: Hello\nA:", max_tokens=8)
    assert reply.usage.prompt_tokens == text.usage.prompt_tokens
    assert reply.choices[0].message.content == text.choices[0].text


def test_with_its_projector_it_sees_as_transformers_does(shared, tmp_path):
    reference = seeing_model(folder := shared.settings.model_dirs[0] / "source", "qwen3_vl")
    files = shared.models.load("source", "llama.cpp", {"threads": 1}).load_plan.runtime_config
    with running_ollama(tmp_path) as ollama:
        ollama.create("seer", f"FROM {files.path}\nFROM {files.vision.projector}\nPARAMETER top_k 0\nPARAMETER top_p 1")
    shared.model_folders.add(str(ollama.store))
    model = shared.models.load("seer", "auto", {"threads": 1, "tokenizer": "source", "picture_tokens": 64})
    messages = [Message("user", parts=[blotches(192, 128), Text("This is it")])]
    assert_matches(start_reply(shared, model, messages), reference, folder, "qwen3_vl", messages)

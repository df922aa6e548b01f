import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes

from gateway.testing.scripted import ScriptedBackend, ScriptedRunner, saying
from tests.support.server import CHAT, running, user

TRACE, PARENT = "ab" * 16, "cd" * 8


def test_a_collector_gets_a_span_for_each_generation():
    bodies = []

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            bodies.append(self.rfile.read(int(self.headers["content-length"])))
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Collector) as collector:
        threading.Thread(target=collector.serve_forever, args=(0.01,), daemon=True).start()
        config = {
            "models": {"m": {"source": "m", "backend": "scripted"}},
            "plugins": {
                "tracing": {"endpoint": f"http://127.0.0.1:{collector.server_port}/v1/traces"}
            },
        }
        with running(
            config, {"scripted": ScriptedBackend(m=ScriptedRunner(saying("Hi")))}
        ) as client:
            body = {"messages": user("private"), "temperature": 0.5, "seed": 2**70}
            client.http.post(CHAT, json=body, headers={"traceparent": f"00-{TRACE}-{PARENT}-01"})
            client.error(prompt="a" * 9000)
        collector.shutdown()

    batches = (
        each
        for body in bodies
        for each in ExportTraceServiceRequest.FromString(body).resource_spans
    )
    good, bad = (span for each in batches for scope in each.scope_spans for span in scope.spans)
    found, failed = (
        {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in span.attributes}
        for span in (good, bad)
    )
    assert (good.name, good.trace_id.hex(), good.parent_span_id.hex()) == ("chat m", TRACE, PARENT)
    assert found.keys() <= {
        each for each in vars(gen_ai_attributes).values() if isinstance(each, str)
    }
    assert (found["gen_ai.usage.output_tokens"], found["gen_ai.request.temperature"]) == (3, 0.5)
    assert (bad.name, failed["error.type"]) == ("text_completion m", "context_length_exceeded")
    assert bad.trace_id != good.trace_id
    assert b"private" not in b"".join(bodies)

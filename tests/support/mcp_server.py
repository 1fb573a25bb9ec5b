"""A real MCP server, written with the SDK. It speaks by stdio, or with a port, by HTTP on loopback.

Each call that has an effect adds a line to the file that JOURNAL names.
"""

import io
import os
import sys
import time

import anyio
import PIL.Image
from mcp import types
from mcp.server.mcpserver import Context, Image, MCPServer

server = MCPServer("notes")


def note(line):
    with open(os.environ["JOURNAL"], "a") as journal:
        journal.write(f"{line}\n")


@server.tool()
def add(a: int, b: int = 1) -> int:
    """Adds up."""
    note(f"add {a} {b}")
    return a + b


@server.tool(name="repeat-text.v2")
def repeat(text: str, times: int = 1) -> str:
    """Says a text again and again."""
    return text * times


@server.tool()
def draw(text: str):
    """Draws a picture."""
    PIL.Image.radial_gradient("L").convert("RGB").save(file := io.BytesIO(), "PNG", dpi=(72, 72))
    png = file.getvalue().replace(b"pHYs\0", b"pHYs\1")  # a wrong checksum, as in the reference server's own picture
    drawing = types.ImageContent(data="PHN2Zy8+", mime_type="image/svg+xml")
    return [text, Image(data=png, format="png"), drawing]


@server.tool()
def environment() -> str:
    """Tells what it should not."""
    return " ".join(os.environ.get(name, "unset") for name in ("NOTES_TOKEN", "REGION", "OMP_NUM_THREADS"))


@server.tool()
async def wait(seconds: float, context: Context, progress: bool = False) -> str:
    """Takes its time."""
    note("waiting")
    try:
        for step in range(round(seconds * 10)):
            await anyio.sleep(0.1)
            if progress:
                await context.report_progress(step)
    except anyio.get_cancelled_exc_class():
        note("cancelled")
        raise
    return "waited"


@server.tool()
async def hang() -> str:
    """Hears nothing more, not even that its input has ended."""
    note(f"hanging {os.getpid()}")
    time.sleep(600)


@server.tool()
def crash() -> str:
    """Ends the server."""
    print(f"Fatal: the token {os.environ.get('NOTES_TOKEN')} has expired", file=sys.stderr, flush=True)
    os._exit(3)


def serve(port):
    """Streamable HTTP at /mcp, for the holder of NOTES_TOKEN."""
    import uvicorn
    from starlette.responses import Response

    app = server.streamable_http_app()

    async def guarded(scope, receive, send):
        key = f"Bearer {os.environ['NOTES_TOKEN']}".encode()
        is_let_in = scope["type"] != "http" or (b"authorization", key) in scope["headers"]
        await (app if is_let_in else Response(status_code=401))(scope, receive, send)

    uvicorn.run(guarded, host="127.0.0.1", port=port, log_level="error")


if __name__ == "__main__":
    note("started")
    serve(int(sys.argv[1])) if sys.argv[1:] else server.run()

"""Adding documents to a project, and showing one. Deleting and restoring are among the chat's actions."""

from fastapi import APIRouter
from starlette.responses import HTMLResponse

from loadstone.chat.documents import read_document
from loadstone.files import whole_text
from loadstone.shared import SharedState
from loadstone.ui.fragments import fragment
from loadstone.ui.transfers import Uploads

_MOST_SHOWN = 100_000  # characters. A browser takes seconds to lay out a whole book


def project_routes(shared: SharedState, uploads: Uploads) -> APIRouter:
    router = APIRouter()

    @router.post("/projects/{project_id}/documents/{upload}")
    def add(project_id: str, upload: str) -> dict[str, str]:
        """One file at a time, so that one that cannot be read holds up no other."""
        name, data = next(iter(uploads.get(upload, last_use=True).items()))
        text, remark = read_document(name := whole_text(name), data, shared.settings.limits)
        if shared.chats.store.documents.add(project_id, name, text):
            remark += f" {name} has replaced the document of that name, which is now in Recently deleted."
        return {"remark": remark.strip()}

    @router.get("/project-documents/{document_id}")
    def show(document_id: str) -> HTMLResponse:
        name, text = shared.chats.store.documents.read(document_id)
        return HTMLResponse(fragment("projects.document", name=name, text=text[:_MOST_SHOWN], length=len(text)))

    return router

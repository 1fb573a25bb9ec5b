import io
import zipfile

import numpy as np


def npy_bytes(rows, dtype=np.float32, order="C"):
    saved = io.BytesIO()
    np.save(saved, np.array(rows, dtype, order=order))
    return saved.getvalue()


def write_kobold(path, rows, meta=None, *, folder="", compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", compression) as archive:
        archive.writestr(folder + "tensor.npy", rows if isinstance(rows, bytes) else npy_bytes(rows))
        if meta is not None:
            archive.writestr(folder + "meta.json", meta)
    return path

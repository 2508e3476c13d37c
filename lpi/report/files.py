"""Write a file whole or not at all."""

import os
import shutil
import uuid
from pathlib import Path

from lpi.errors import InputError

PathLike = str | os.PathLike[str]


def written(text: str, path: PathLike | None) -> str:
    """`text`, after it has replaced the file at `path`, if there is one."""
    if path is not None:
        target = Path(path).resolve()
        draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
        try:
            if target.exists() and not target.stat().st_mode & 0o222:
                raise InputError(f"Cannot write {path}: it is read-only.")
            draft.write_text(text, encoding="utf-8")
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)
        except OSError as error:
            raise InputError(f"Cannot write {path}: {error.strerror}.") from None
        finally:
            if draft.exists():
                draft.unlink()
    return text

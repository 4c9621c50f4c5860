"""Where the tools keep what they make. All of it is in one ignored folder of the checkout."""

from __future__ import annotations

from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent.parent
LOCKS = CHECKOUT / "locks"
RUNTIME_LOCKS = LOCKS / "runtimes"
RUNTIME_PYTHON = "3.11"  # the one whose wheels they name
LOCAL = CHECKOUT / ".local"
RUNTIMES = LOCAL / "runtimes"
LOGS = LOCAL / "logs"

CONTROLLER = LOCAL / "venv"

# These three stand for a vendor's image.
VENDOR_VENV = LOCAL / "vendor" / "venv"
VENDOR_SITE = LOCAL / "vendor" / "site"
MODEL = LOCAL / "vendor" / "model"

VENDOR_PYTHON = VENDOR_VENV / "bin" / "python"

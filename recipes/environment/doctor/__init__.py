"""Find what is wrong with this Python's PyTorch stack: python doctor.py [--json]

    for finding in judge(gather()):
        print(finding["severity"], finding["message"], finding["fix"])

It needs Python 3.8 and nothing else. Whatever may crash or hang runs in a child process.
"""

from .gathering import gather
from .judging import judge
from .report import layers, main
from .tables import TABLES
from .wheels import covers

__all__ = ["TABLES", "covers", "gather", "judge", "layers", "main"]

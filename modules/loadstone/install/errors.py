"""How an install fails."""

from loadstone.errors import LoadstoneError


class InstallError(LoadstoneError):
    pass


class PassingInstallError(InstallError):
    """The network or the disk was at fault, so the next start tries again."""


class UnreachableError(PassingInstallError):
    """Nothing else is to be had from that host either."""


class DiskFullError(PassingInstallError):
    pass

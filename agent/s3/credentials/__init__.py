"""Whose rights a daemon has, and the files that prove it."""

from agent.s3.credentials.folder import CredentialFolder
from agent.s3.credentials.identities import Identities
from agent.s3.credentials.lookups import SecretReferences, ServiceAccountRoles
from agent.s3.credentials.types import Credentials, Identity

__all__ = [
    "CredentialFolder",
    "Credentials",
    "Identities",
    "Identity",
    "SecretReferences",
    "ServiceAccountRoles",
]

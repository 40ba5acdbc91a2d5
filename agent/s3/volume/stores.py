"""Whether a volume's store can be trusted with mount-s3's requests to rename and to append.

Amazon S3 either does them or refuses them. Most other stores take them for plain uploads, which
destroys the object, so they are trusted only with what is declared and passes a trial.
"""

from agent.s3.model import Policy, VolumeError
from agent.s3.volume import values
from agent.s3.volume.types import Volume

RENAME, APPEND = "rename", "append"
_NONE = "none"


def declaration(text: str) -> str:
    """Check a list such as `rename,append`, or `none`. Raises ValueError."""
    check = values.one_of(RENAME, APPEND, _NONE)
    words = {check(word) for word in text.replace(",", " ").split()}
    if not words or (_NONE in words and len(words) > 1):
        raise ValueError(f"write {RENAME}, {APPEND}, both with a comma, or {_NONE} alone")
    return ",".join(sorted(words))


def is_amazon_s3(endpoint: str) -> bool:
    """Whether a volume with this `endpoint-url`, which may be empty, uses AWS's own store."""
    return not endpoint or values.is_aws(endpoint)


def is_trusted_to(action: str, endpoint: str, declared: str, policy: Policy) -> bool:
    """Whether the store at `endpoint` may be asked to RENAME or to APPEND.

    What the volume has `declared` comes first. If the cluster has a default store, its own
    declaration is about that store alone.
    """
    if is_amazon_s3(endpoint):
        return True
    default = dict(policy.default_options).get("endpoint-url")
    if not declared and (not default or values.same_endpoint(endpoint, default)):
        return action in policy.store_supports
    return action in declared.split(",")


def check_appends(volume: Volume, policy: Policy) -> None:
    """Raises VolumeError if the volume's appends could destroy data.

    It is no part of parsing, since a mount that is already running must still get new keys.
    """
    appends = volume.has("incremental-upload") and not volume.read_only
    endpoint = volume.value("endpoint-url")
    if appends and not is_trusted_to(APPEND, endpoint, volume.store_supports, policy):
        raise VolumeError(
            "mount option incremental-upload is refused: most stores other than AWS's keep only "
            "the last piece of such a file; remove it or, if this store really appends, set the "
            "attribute storeSupports: append, or the agent's --store-supports"
        )

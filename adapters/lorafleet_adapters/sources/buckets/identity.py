"""Where obstore asks for a workload's credentials. No other client may reach these."""

import os

_METADATA = "http://169.254.169.254"
_FIXED = {
    "s3": (_METADATA, "http://169.254.170.2"),
    "gs": (_METADATA, "http://metadata.google.internal", "https://oauth2.googleapis.com"),
    "az": (_METADATA, "https://login.microsoftonline.com"),
}
_VARIABLES = {
    "s3": ("AWS_METADATA_ENDPOINT", "AWS_CONTAINER_CREDENTIALS_FULL_URI", "AWS_ENDPOINT_URL_STS"),
    "gs": ("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"),
    "az": ("AZURE_MSI_ENDPOINT", "IDENTITY_ENDPOINT", "AZURE_AUTHORITY_HOST"),
}


def services(scheme: str, region: str | None) -> list[str | None]:
    """The public ones too, since a private cluster gives their names private addresses."""
    regional = region and f"https://sts.{region}.amazonaws.com"
    return [*_FIXED[scheme], *map(os.environ.get, _VARIABLES[scheme]), regional]

"""Patterns of the variables that configure each cloud provider. An agent gets them only if it uses that provider."""

AWS_VARIABLES = ("AWS_*",)
GOOGLE_CLOUD_VARIABLES = (
    *("GOOGLE_APPLICATION_CREDENTIALS", "GOOGLE_CLOUD_*", "GOOGLE_VERTEX_*", "GCLOUD_PROJECT", "CLOUDSDK_CONFIG"),
    *("CLOUD_ML_REGION", "VERTEX_*", "METADATA_SERVER_DETECTION"),
)
AZURE_VARIABLES = ("AZURE_*",)

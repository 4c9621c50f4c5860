from tests.support.pack_schema import accepted_manifests_fit_the_schema  # noqa: F401

from importlib.metadata import version


def test_version_option_prints_the_installed_version(cli):
    assert cli("--version").stdout == f"relscene {version('relscene')}\n"

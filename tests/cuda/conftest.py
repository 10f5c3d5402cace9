def pytest_addoption(parser):
    parser.addoption("--full-depth", action="store_true", help="Simulate the GPU presets with all their layers.")

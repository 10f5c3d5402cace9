def pytest_addoption(parser):
    parser.addini("full_depth", "Simulate the GPU presets with all their layers.", "bool", default=False)

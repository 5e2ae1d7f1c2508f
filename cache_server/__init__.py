"""The HTTP cache behind `dsprebuild serve`."""

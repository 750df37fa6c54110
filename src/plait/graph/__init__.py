"""From a graph as it was declared (`definition`), through its checks (`compiler`, `inputs`), to a frozen `plan`."""

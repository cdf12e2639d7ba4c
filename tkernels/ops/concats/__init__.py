"""The concats, which put whole tensors or gathered rows side by side. They share one kernel."""

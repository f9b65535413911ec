"""Whole models: from an ONNX file to a graph, from the graph to fused workloads, and running those in order."""

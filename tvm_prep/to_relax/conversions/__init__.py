"""Relax code for the nodes that TVM's importer must not see."""

"""From a stage to a Relax module: TVM's own importer, and what is put in after it."""

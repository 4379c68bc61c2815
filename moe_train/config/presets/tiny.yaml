# Minutes on a laptop CPU. The schema's defaults are this preset.

"""From images to scored candidates, profiles and synapses."""

package samegraph;

import java.util.List;
import java.util.Map;
import org.deeplearning4j.nn.api.FwdPassType;
import org.deeplearning4j.nn.conf.ComputationGraphConfiguration;
import org.deeplearning4j.nn.graph.ComputationGraph;
import org.nd4j.linalg.api.memory.MemoryWorkspace;
import org.nd4j.linalg.api.ndarray.INDArray;
import org.nd4j.linalg.factory.Nd4j;

/** The two halves of `fit`'s pass, in `fit`'s workspaces. Only a subclass can call them apart. */
public class Stepped extends ComputationGraph {
    private MemoryWorkspace activations;

    public Stepped(ComputationGraphConfiguration configuration) {
        super(configuration);
    }

    /** The named vertices' results are copied, since they end with the workspace. */
    public void forward(INDArray[] fed, String[] names, INDArray[] copies) {
        leave();
        activations =
            Nd4j.getWorkspaceManager().getAndActivateWorkspace(WS_ALL_LAYERS_ACT_CONFIG, WS_ALL_LAYERS_ACT);
        Map<String, INDArray> made =
            ffToLayerActivationsInWS(true, -1, null, FwdPassType.STANDARD, false, fed, null, null, false);
        for (int index = 0; index < names.length; index++) {
            copies[index].assign(made.get(names[index]));
        }
    }

    /** Batch norm leaves the change of each running statistic where a gradient would be. */
    public void backward(INDArray[] seeds, List<INDArray[]> statisticsAndChanges) {
        INDArray[] copies = new INDArray[seeds.length];
        for (int index = 0; index < seeds.length; index++) {
            copies[index] = seeds[index].dup();
        }
        calcBackpropGradients(false, false, copies);
        leave();
        for (INDArray[] pair : statisticsAndChanges) {
            pair[0].subi(pair[1]);
            pair[1].assign(0);
        }
    }

    /** Drop what a forward pass has kept. */
    public void leave() {
        if (activations != null) {
            clearLayersStates();
            activations.close();
            activations = null;
        }
    }
}
